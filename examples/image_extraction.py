"""A typed value from an image: bytegate's logits processor in a vision model's `generate`."""

from typing import Literal

from PIL import Image, ImageDraw, ImageFont
from pydantic import BaseModel
from transformers import AutoModelForImageTextToText, AutoProcessor

import bytegate

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Sign(BaseModel):
    text: str
    color: Literal["red", "green", "blue"]


image = Image.new("RGB", (512, 512), "blue")
ImageDraw.Draw(image).text((256, 256), "GATE 42", "white", ImageFont.load_default(100), anchor="mm")

model = AutoModelForImageTextToText.from_pretrained(NAME, dtype="float32")
processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
question = "Give the text on this sign and its background color as JSON."
content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)

with bytegate.logits_processor(model, Sign, tokenizer=processor) as constrained:
    [row] = model.generate(**inputs, logits_processor=constrained, max_new_tokens=50)
print(repr(constrained.parse(row)))
