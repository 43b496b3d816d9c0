"""Watch unedited runs of public trainers, right and faulty, and say whether each verdict is right.

Arguments keep only the runs whose names hold one of them.
"""

import sys
import tempfile
import warnings
from functools import partial

import lightning
import peft
import torch
import transformers
import trl
from datasets import Dataset
from torch.utils.data import DataLoader

from maskspec import watch

TEXTS = [
    "The river rose in the night, and by morning the lower field was a lake.",
    "She counted the coins twice.",
    "Nobody had told the driver that the bridge was closed for repairs until the spring, "
    "so he waited there for an hour with the engine running.",
    "Rain again, and wind with it, and no sign of the ferry.",
    "A good map shows what matters and leaves out the rest of the country.",
    "They painted the door green, then thought better of it and painted it red.",
    "The kettle sang.",
    "Every winter the old dog found a new place to sleep, a little nearer to the stove.",
] * 8
FOLDER = tempfile.TemporaryDirectory()
BRIEF = {
    "output_dir": FOLDER.name,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
}


def tokenizer_with(pad="<pad>"):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.add_special_tokens({"pad_token": pad})
    return tokenizer


def llama(tokenizer, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=2, **sizes, **ids, **options
    )
    return transformers.LlamaForCausalLM(config)


def encoded(tokenizer):
    return [{"input_ids": tokenizer(text + tokenizer.eos_token).input_ids} for text in TEXTS]


class MeanOfMeans(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


def trainer(pad="<pad>", flattened=False, edit=dict, kind=transformers.Trainer):
    tokenizer = tokenizer_with(pad)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    collator = transformers.DataCollatorWithFlattening() if flattened else collator
    return kind(
        llama(tokenizer, use_cache=False),
        transformers.TrainingArguments(**BRIEF),
        lambda rows: edit(collator(rows)),
        encoded(tokenizer),
    ).train


def shifted_too(batch):
    return {**batch, "labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)}


def with_mask_of_ones(batch):
    return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}


def with_every_label(batch):
    return {**batch, "labels": batch["input_ids"]}


def t5(accumulation):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    rows = [dict(tokenizer(a, text_target=b)) for a, b in zip(TEXTS[1:], TEXTS, strict=False)]
    settings = BRIEF | {"gradient_accumulation_steps": accumulation}
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    return transformers.Trainer(
        model, transformers.TrainingArguments(**settings), collator, rows
    ).train


def masked_lm():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.Trainer(
        transformers.BertForMaskedLM(transformers.BertConfig(**sizes)),
        transformers.TrainingArguments(**BRIEF | {"gradient_accumulation_steps": 1}),
        transformers.DataCollatorForLanguageModeling(tokenizer),
        [dict(tokenizer(text)) for text in TEXTS],
    ).train


def of_trl(kind, config, columns, settings, **options):
    tokenizer = tokenizer_with()
    return kind(
        llama(tokenizer),
        args=config(**BRIEF | {"bf16": False} | settings),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tokenizer,
        **options,
    ).train


def sft(lora=False, **settings):
    adapter = peft.LoraConfig(task_type="CAUSAL_LM") if lora else None
    columns = {"prompt": [text + "\n" for text in TEXTS[::-1]], "completion": TEXTS}
    return of_trl(trl.SFTTrainer, trl.SFTConfig, columns, settings, peft_config=adapter)


def dpo():
    prompts = [text + "\n" for text in TEXTS[2:]]
    columns = {"prompt": prompts, "chosen": TEXTS[1:-1], "rejected": TEXTS[:-2]}
    reference = llama(tokenizer_with())
    return of_trl(trl.DPOTrainer, trl.DPOConfig, columns, {}, ref_model=reference)


def grpo():
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    settings = {"num_generations": 4, "max_completion_length": 12}
    return of_trl(trl.GRPOTrainer, trl.GRPOConfig, {"prompt": TEXTS}, settings, reward_funcs=length)


class Lit(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, number):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(accumulation):
    tokenizer = tokenizer_with()
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    loader = DataLoader(encoded(tokenizer), 4, collate_fn=collator)
    fitter = lightning.Trainer(
        accelerator="cpu",
        default_root_dir=FOLDER.name,
        accumulate_grad_batches=accumulation,
        enable_progress_bar=False,
        enable_model_summary=False,
        max_epochs=1,
    )
    return partial(fitter.fit, Lit(llama(tokenizer)), loader)


RUNS = {
    "Trainer, padded": (trainer, None),
    "Trainer, flattened": (partial(trainer, flattened=True), None),
    "Trainer, T5": (partial(t5, 1), None),
    "Trainer, masked LM": (masked_lm, None),
    "SFT": (sft, None),
    "SFT, LoRA": (partial(sft, lora=True), None),
    "SFT, padding-free": (partial(sft, padding_free=True, max_length=None), None),
    "SFT, bfloat16": (partial(sft, bf16=True), None),
    "DPO": (dpo, None),
    "GRPO": (grpo, None),
    "Lightning": (partial(with_lightning, 1), None),
    "Lightning, accumulating": (partial(with_lightning, 2), "train.weights"),
    "Trainer, T5, accumulating": (partial(t5, 2), "train.weights"),
    "Trainer, a mean of means": (partial(trainer, kind=MeanOfMeans), "train.weights"),
    "Trainer, two shifts": (partial(trainer, edit=shifted_too), "train.next"),
    "Trainer, pad is EOS": (partial(trainer, pad="<|endoftext|>"), "train.end"),
    "Trainer, pads scored": (partial(trainer, edit=with_every_label), "train.pairs"),
    "Trainer, flattened, labels across documents": (
        partial(trainer, flattened=True, edit=with_every_label),
        "train.pairs",
    ),
    "Trainer, flattened, a mask of ones": (
        partial(trainer, flattened=True, edit=with_mask_of_ones),
        "model.documents",
    ),
}


def main(words):
    warnings.simplefilter("ignore")
    wrong = []
    for name, (build, law) in RUNS.items():
        if words and not any(word in name for word in words):
            continue
        report = watch(build(), raises=False)
        found_targets = report.results["train.target"].status != "not_run" or "masked" in name
        is_right = [each.law for each in report.failures] == [law] if law else bool(report)
        is_right = is_right and found_targets
        print(f"{name}: {report.status} {law or ''}, {report.seconds:.1f} s", flush=True)
        if not is_right:
            wrong.append(name)
            print(report)
    return f"wrong verdicts: {', '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
