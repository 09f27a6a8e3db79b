"""Constrain transformers' `generate`, here with beam search over a padded batch."""

from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import bytegate

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Person(BaseModel):
    name: str
    age: int


model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
chats = [
    [{"role": "user", "content": f"Give the name and age as JSON: {text}"}]
    for text in ("Maria is 31.", "Bob is 45 years old.")
]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

with bytegate.logits_processor(model, Person, tokenizer=tokenizer) as processor:
    rows = model.generate(**inputs, logits_processor=processor, num_beams=2, max_new_tokens=60)

for row in rows:
    print(repr(processor.parse(row)))
