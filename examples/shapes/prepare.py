"""Writes what shapes.yaml needs into runs/shapes_inputs: pictures, their rows, and SmolVLM set to one tile an image."""

import json
import random
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
folder, rng = Path(__file__).resolve().parents[2] / "runs" / "shapes_inputs", random.Random(0)
(folder / "pictures").mkdir(parents=True, exist_ok=True)

rows = []
for number in range(40):
    colour, shape = rng.choice(COLOURS), rng.choice(["circle", "square"])
    left, top, size = rng.randint(4, 28), rng.randint(4, 28), rng.randint(20, 32)
    picture = Image.new("RGB", (64, 64), "white")
    pen = ImageDraw.Draw(picture)
    (pen.ellipse if shape == "circle" else pen.rectangle)([left, top, left + size, top + size], fill=colour)
    picture.save(folder / (path := f"pictures/{number}.png"))
    row = {"prompt": "Name the colour and the shape.", "image": path, "colour": colour, "shape": shape}
    rows.append(json.dumps(row) + "\n")
(folder / "test.jsonl").write_text("".join(rows[:8]))
(folder / "train.jsonl").write_text("".join(rows[8:]))

# As it comes, the processor enlarges even these pictures and cuts each into 17 tiles, which is too slow for a CPU.
model = snapshot_download(
    "HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
)
shutil.copytree(model, folder / "model", dirs_exist_ok=True, copy_function=shutil.copyfile)
settings = folder / "model" / "preprocessor_config.json"
one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
settings.write_text(json.dumps(json.loads(settings.read_text()) | one_tile))
