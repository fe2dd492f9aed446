"""Fine-tune distilgpt2 with LoRA in the Hugging Face Trainer. Kill it and start it again: it goes on exactly.

python examples/trainer_lora.py FOLDER
"""

import pydoc_data.topics
import sys

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from statekeep.integrations.transformers import attach

BASE = "distilbert/distilgpt2"

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), lora)

tokens = tokenizer(pydoc_data.topics.topics["assignment"][:1000])["input_ids"]  # A page of Python's manual.
samples = [{"input_ids": tokens[at : at + 16], "labels": tokens[at : at + 16]} for at in range(0, 96, 16)]

arguments = TrainingArguments(
    sys.argv[1], per_device_train_batch_size=2, num_train_epochs=2, save_steps=2, save_total_limit=2
)
trainer = attach(Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer))
trainer.train(resume_from_checkpoint=True)
print("Trained to step", trainer.state.global_step)
