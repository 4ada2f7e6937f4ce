"""transformers' `pipeline` on a prepared model, beside stock PEFT with one input at a time."""

import copy

import pytest
import tokenizers
import transformers

import lora_fused
from peft_models import MIX, adapted, alone, base_llama, llama
from support import DEVICE

TEXTS = ["3 4 5", "6 7", "8 9 10 11", "12", "13 14"]


def pipeline_for(task, model):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(131)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", padding_side="left"
    )
    return transformers.pipeline(task, model, tokenizer=tokenizer, device=DEVICE)


def classifier():
    base = transformers.LlamaForSequenceClassification(base_llama(num_labels=3).config)
    return adapted(base, (4, 8, 3), task_type="SEQ_CLS", lora_alpha=32)


def each_alone(task, plain, names, **settings):
    pairs = zip(TEXTS, names, strict=True)
    return [pipeline_for(task, alone(plain, name))([text], **settings)[0] for text, name in pairs]


@pytest.mark.parametrize("batch_size", [1, 2, 5, 8])
def test_generation_splits_the_names_with_its_batches(batch_size):
    plain, settings = llama((4, 8, 3), lora_alpha=32), {"max_new_tokens": 4, "do_sample": False}
    pipe = pipeline_for("text-generation", lora_fused.prepare(copy.deepcopy(plain)))
    got = pipe(TEXTS, adapter_names=MIX, batch_size=batch_size, **settings)
    assert got == each_alone("text-generation", plain, MIX, **settings) != pipe(TEXTS, **settings)


@pytest.mark.parametrize("given", [list, lambda texts: (text for text in texts)], ids=["list", "generator"])
def test_a_classifier_gets_the_names_that_went_to_its_tokenizer(given):
    plain = classifier()
    pipe = pipeline_for("text-classification", lora_fused.prepare(copy.deepcopy(plain)))
    want = pytest.approx([each["score"] for each in each_alone("text-classification", plain, MIX)], abs=1e-4)
    assert [each["score"] for each in pipe(given(TEXTS), adapter_names=MIX, batch_size=2)] == want
    assert [
        pipe(text, adapter_names=[name])[0]["score"] for text, name in zip(TEXTS, MIX, strict=True)
    ] == want
    assert [each["score"] for each in pipe(TEXTS)] != want


def test_a_list_as_long_as_a_batch_holds_for_each_batch():
    plain, settings = llama((4, 8, 3), lora_alpha=32), {"max_new_tokens": 4, "do_sample": False}
    pipe = pipeline_for("text-generation", lora_fused.prepare(copy.deepcopy(plain)))
    want = each_alone("text-generation", plain, ["a1"] * 5, **settings)
    assert pipe(TEXTS, adapter_names=["a1"], **settings) == want
    with pytest.raises(ValueError, match="each of the pipeline's 5 inputs, got 4"):
        pipe(TEXTS, adapter_names=MIX[:4], batch_size=2, **settings)


def test_inputs_in_pieces_take_one_adapter():
    plain, task = classifier(), "zero-shot-classification"
    pipe, labels = pipeline_for(task, lora_fused.prepare(copy.deepcopy(plain))), ["20", "21", "22"]
    want = each_alone(task, plain, ["a2"] * 5, candidate_labels=labels)
    got = pipe(TEXTS, candidate_labels=labels, adapter_names=["a2"] * 5, batch_size=2)
    assert [each["scores"] for each in got] == [pytest.approx(each["scores"], abs=1e-4) for each in want]
    with pytest.raises(ValueError, match="cuts its inputs into pieces"):
        pipe(TEXTS, candidate_labels=labels, adapter_names=MIX)
