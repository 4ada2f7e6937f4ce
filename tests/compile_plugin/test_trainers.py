"""transformers' and TRL's trainers on a prepared model, and what the plain backend says when shut out."""

import copy
import re
import warnings

import pytest
import tokenizers
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict

import lora_fused
from peft_models import MIX, base_llama, llama, prompt
from support import DEVICE, QUICK, assert_close, needs_compiled_checkpoints

STEPS = 4


def tokenizer():
    words = tokenizers.models.WordLevel({str(i): i for i in range(131)}, "1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="2"
    )


def trainer_for(kind, model, folder, more=(), **columns):
    rows = torch.randint(1, 131, (16, 6), generator=torch.Generator().manual_seed(0)).tolist()
    settings = {
        "max_steps": STEPS,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
    }
    settings |= {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "use_cpu": DEVICE == "cpu",
        **dict(more),
    }
    data = [{"input_ids": row, "labels": row, **columns} for row in rows]
    if kind == "Trainer":
        arguments = transformers.TrainingArguments(folder, gradient_checkpointing=True, **settings)
        return transformers.Trainer(model, arguments, train_dataset=data)
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    arguments = trl.SFTConfig(folder, **settings)
    assert arguments.gradient_checkpointing
    return trl.SFTTrainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(data), processing_class=tokenizer()
    )


def losses(trainer):
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
@pytest.mark.slow
def test_training_saving_and_resuming(kind, tmp_path):
    needs_compiled_checkpoints()
    base = base_llama().to(DEVICE)
    config = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    plain = get_peft_model(copy.deepcopy(base), config)
    fast, start = lora_fused.compile(copy.deepcopy(plain), options=QUICK), copy.deepcopy(plain.state_dict())
    ours, theirs = (
        trainer_for(kind, model, tmp_path / name) for name, model in (("fast", fast), ("plain", plain))
    )
    theirs.train()
    with lora_fused.capture() as report:
        ours.train()
    assert report.counts["lora"] == 7, report
    assert not torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint
    assert_close(losses(ours), losses(theirs), 2e-3)

    trained = copy.deepcopy(fast.state_dict())
    fast.load_state_dict(start)
    trainer_for(kind, fast, tmp_path / "again").train(str(tmp_path / "fast/checkpoint-2"))
    assert_close(fast.state_dict(), trained)
    opened = PeftModel.from_pretrained(base, tmp_path / f"fast/checkpoint-{STEPS}")
    assert_close(get_peft_model_state_dict(opened), get_peft_model_state_dict(fast))


def test_a_replaced_forward_follows_the_mix(no_grad):
    plain, batch = llama((4, 8, 3), target_modules=["v_proj", "lm_head"]), prompt()
    fast = lora_fused.compile(copy.deepcopy(plain), options=QUICK)
    core = fast.get_base_model()
    core.forward = lambda input_ids, **_: core.lm_head(core.model(input_ids, use_cache=False)[0])
    with lora_fused.capture() as report:
        assert_close(fast(**batch, adapter_names=MIX), plain(**batch, adapter_names=MIX).logits)
    assert report.counts["lora"] == 1


@pytest.mark.parametrize(("settings", "cause"), [({}, "checkpointed layers"), ({"use_dora": True}, "DoRA")])
def test_the_plain_backend_says_why_it_is_shut_out(settings, cause):
    model, batch = llama(target_modules=["v_proj"], **settings).train(), prompt()
    if not settings:
        model.gradient_checkpointing_enable()
    with lora_fused.capture() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.compile(model, backend="lora_fused", options=QUICK)(**batch, labels=batch["input_ids"])
    if settings and len(report.graphs) == 1 and report.counts["lora"]:
        pytest.skip("in these releases, DoRA does not break the graph")
    told = [each for each in caught if re.search(f"{cause}.*lora_fused.compile", str(each.message))]
    assert len(told) == sum(cause in each.reason for each in report.declined) == 1


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_column_of_names_that_a_trainer_drops_is_refused(kind, tmp_path):
    model = lora_fused.prepare(llama((4, 4)))
    with pytest.raises(ValueError, match=f"the dataset has this column, but {kind} drops it"):
        trainer_for(kind, model, tmp_path, adapter_names="a1").train()


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_so_is_that_of_a_dataset_given_later(method, tmp_path):
    trainer = trainer_for("Trainer", lora_fused.prepare(llama((4, 4))), tmp_path)
    getattr(trainer, method)(trainer.train_dataset)
    with pytest.raises(ValueError, match="the dataset has this column"):
        getattr(trainer, method)([{**row, "adapter_names": "a1"} for row in trainer.train_dataset])


def test_packing_in_the_trainer_warns_that_it_drops_the_names(tmp_path):
    model = lora_fused.prepare(llama((4, 4)))
    trainer = trainer_for("SFTTrainer", model, tmp_path, {"packing": True}, adapter_names="a1")
    with pytest.warns(UserWarning, match="packing=True drops any column adapter_names"):
        trainer.train()


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_a_collator_that_keeps_the_names_trains_those_adapters(kind, tmp_path):
    model = lora_fused.prepare(llama((4, 4)))
    model.base_model.set_adapter(["a0", "a1"])
    trainer, before = (
        trainer_for(kind, model, tmp_path, adapter_names="a1"),
        copy.deepcopy(model.state_dict()),
    )
    trainer.args.remove_unused_columns, collate = False, trainer.data_collator
    trainer.data_collator = lambda rows: {
        **collate(rows),
        "adapter_names": [r["adapter_names"] for r in rows],
    }
    trainer.train()
    changed = {key for key, weight in model.state_dict().items() if not torch.equal(weight, before[key])}
    assert changed == {key for key in before if ".a1." in key}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:lora_fused")
@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_generating_and_training_in_turn_compiles_nothing(kind, tmp_path):
    needs_compiled_checkpoints()
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    config = LoraConfig(r=4, target_modules=["q_proj"], task_type="CAUSAL_LM")
    model, graphs = lora_fused.compile(get_peft_model(base_llama().to(DEVICE), config), options=QUICK), []

    class Counting(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            graphs.append(len(report.graphs))

    arguments = getattr(trl, f"{kind}Config")(
        tmp_path, max_steps=4, per_device_train_batch_size=4, num_generations=2, max_completion_length=4,
        beta=0.1, use_cpu=DEVICE == "cpu", bf16=False, generation_kwargs={"min_new_tokens": 4},
    )  # fmt: skip
    trainer = getattr(trl, f"{kind}Trainer")(
        model, reward_funcs=lambda completions, **_: list(map(len, completions)), args=arguments,
        train_dataset=datasets.Dataset.from_list([{"prompt": "5"}] * 16), processing_class=tokenizer(),
        callbacks=[Counting()],
    )  # fmt: skip
    with lora_fused.capture() as report:
        trainer.train()
    assert report.counts["lora"] and graphs == graphs[:1] * 4
