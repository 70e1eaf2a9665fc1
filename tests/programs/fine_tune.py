"""Fine-tunes distilgpt2 the usual ways, and prints a digest of the final weights. It knows nothing of gradtape."""

import argparse
import hashlib

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"
STEPS, MICRO_BATCHES = 7, 2
TEXT = "The ferry left at dawn, and by noon the harbour town lay far behind, a thin line under the hills. "


def plant_overflow(model, call):
    """One call of block 3's activation gives values so large that the projection after it overflows."""
    calls = iter(range(10**6))

    def amplify(module, inputs, output):
        return (output.clamp(0, 1) * 3e38) if next(calls) == call else output

    model.transformer.h[3].mlp.act.register_forward_hook(amplify)


def with_trainer(model, samples, fault):
    if fault:
        plant_overflow(model, call=5)
    options = TrainingArguments("out", max_steps=STEPS, per_device_train_batch_size=2, save_strategy="no", use_cpu=True)
    Trainer(model, options, train_dataset=samples).train()
    return model


def with_lora(model, samples, fault):
    if fault:
        plant_overflow(model, call=5 * MICRO_BATCHES + 1)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    loader = torch.utils.data.DataLoader(samples, batch_size=2, shuffle=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return model


parser = argparse.ArgumentParser()
parser.add_argument("way", choices=["trainer", "lora"])
parser.add_argument("--fault", action="store_true")
arguments = parser.parse_args()

set_seed(0)
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(TEXT * 30).input_ids)
samples = [{"input_ids": ids, "labels": ids} for ids in tokens.split(16)[: 2 * STEPS * MICRO_BATCHES]]
fine_tune = with_trainer if arguments.way == "trainer" else with_lora
tuned = fine_tune(AutoModelForCausalLM.from_pretrained(MODEL), samples, arguments.fault)

weights = hashlib.sha256()
for parameter in tuned.parameters():
    weights.update(parameter.detach().numpy().tobytes())
print(weights.hexdigest())
