// out += each token's adapters, read where they lie. `cpu_kernel.py` builds it.

#include <torch/csrc/inductor/cpp_prefix.h>

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>
#include <algorithm>
#include <cstring>
#include <vector>

// The types and the table's fields are defined here.

namespace {

using Floats = at::vec::Vectorized<float>;
constexpr int64_t LANES = Floats::size();
constexpr int64_t AT_ONCE = 4;  // independent sums, which hide each other's latency

// One adapter that one token uses.
struct Use {
  int64_t slot, token;
  float factor;
};

template <typename T>
Floats as_floats(const T* from, int64_t count = LANES) {
  if constexpr (std::is_same_v<T, float>) {
    return Floats::loadu(from, count);
  } else {
    return std::get<0>(at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(from, count)));
  }
}

template <typename T>
void shrink(const Input* x, const T* a, int64_t rank, int64_t depth, float factor, float* low) {
  const int64_t whole = depth / LANES * LANES;
  for (int64_t first = 0; first < rank; first += AT_ONCE) {
    const T* rows[AT_ONCE];
    Floats sums[AT_ONCE];
    for (int64_t i = 0; i < AT_ONCE; ++i) {
      rows[i] = a + std::min(first + i, rank - 1) * depth;
      sums[i] = Floats(0);
    }
    for (int64_t k = 0; k < whole; k += LANES) {
      const Floats inputs = as_floats(x + k);
#pragma GCC unroll 4
      for (int64_t i = 0; i < AT_ONCE; ++i) sums[i] = at::vec::fmadd(inputs, as_floats(rows[i] + k), sums[i]);
    }
    for (int64_t i = 0; i < std::min(AT_ONCE, rank - first); ++i) {
      float sum = at::vec::vec_reduce_all<float>(std::plus<Floats>(), sums[i]);
      for (int64_t k = whole; k < depth; ++k) sum += float(x[k]) * float(rows[i][k]);
      low[first + i] = sum * factor;
    }
  }
}

// So many rows of B as `turned[rank, LANES]`, so that a vector holds one rank of several outputs.
template <typename T>
void turn(const T* b, int64_t rank, int64_t rows, float* turned) {
  for (int64_t first = 0; first < rank; first += LANES) {
    float square[LANES * LANES];
    for (int64_t row = 0; row < LANES; ++row) {
      const int64_t count = std::min(LANES, rank - first);
      (row < rows ? as_floats(b + row * rank + first, count) : Floats(0)).store(square + row * LANES);
    }
    at::vec::transpose_mxn<float, LANES, LANES>(square, LANES, turned + first * LANES, LANES);
  }
}

template <typename Function>
void with_matrix(const int64_t* row, int64_t field, Function function) {
  if (row[FORM] & NARROW) {
    function(reinterpret_cast<const Narrow*>(row[field]));
  } else {
    function(reinterpret_cast<const Wide*>(row[field]));
  }
}

}  // namespace

extern "C" void kernel(
    float* out, const Input* x, const int64_t* table, const int32_t* slots, const float* strengths,
    int64_t has_strengths, int64_t tokens, int64_t row_length, int64_t stack, int64_t slot_count,
    int64_t room, int64_t depth, int64_t width, int64_t threads) {
  std::vector<Use> uses;
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t layer = 0; layer < stack; ++layer) {
      const int64_t index = token / row_length * stack + layer, slot = slots[index];
      const float strength = has_strengths ? strengths[index] : 1;
      if (slot < 0 || slot >= slot_count || !table[slot * FIELDS + RANK] || strength == 0) continue;
      double scale;
      std::memcpy(&scale, table + slot * FIELDS + SCALE, sizeof scale);
      uses.push_back({slot, token, float(scale * strength)});
    }
  }
  std::stable_sort(uses.begin(), uses.end(), [](Use one, Use other) { return one.slot < other.slot; });
  const int64_t count = uses.size();
  std::vector<float> lows(count * room);

#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; ++i) {
      const int64_t* row = table + uses[i].slot * FIELDS;
      with_matrix(row, A, [&](auto* a) {
        shrink(x + uses[i].token * depth, a, row[RANK], depth, uses[i].factor, &lows[i * room]);
      });
    }
    std::vector<float> turned((room + LANES) * LANES);
    for (int64_t first = 0, past = 0; first < count; first = past) {
      while (past < count && uses[past].slot == uses[first].slot) ++past;
      const int64_t *row = table + uses[first].slot * FIELDS, rank = row[RANK];
      // A static schedule gives a thread the same outputs each time, so none need wait for another.
#pragma omp for schedule(static) nowait
      for (int64_t n = 0; n < width; n += LANES) {
        const int64_t outputs = std::min(LANES, width - n);
        with_matrix(row, B, [&](auto* b) { turn(b + n * rank, rank, outputs, turned.data()); });
        for (int64_t i = first; i < past; ++i) {
          Floats delta(0);
          for (int64_t r = 0; r < rank; ++r) {
            delta = at::vec::fmadd(Floats(lows[i * room + r]), as_floats(&turned[r * LANES]), delta);
          }
          float* target = out + uses[i].token * width + n;
          (as_floats(target, outputs) + delta).store(target, outputs);
        }
      }
    }
  }
}
