"""Embed each line of a text file with all-MiniLM-L6-v2. Row i of the result belongs to line i, however it is run.

    python examples/embed_text.py README.md embeddings
    torchrun --standalone --nproc-per-node 2 examples/embed_text.py README.md embeddings

After a crash, add --resume to compute only what is missing. Read the result with `reloader.load_predictions`.
"""

import argparse
import os

import torch
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import reloader

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(torch.nn.Module):
    def __init__(self, name=MODEL):
        super().__init__()
        self.tokenizer, self.encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    def forward(self, texts):
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=256, return_tensors="pt")
        tokens = tokens.to(self.encoder.device)
        total = (self.encoder(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)
        return {"text": list(texts), "embedding": torch.nn.functional.normalize(total)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", help="UTF-8 text, one passage a line")
    parser.add_argument("out", help="the directory to write to")
    parser.add_argument("--model", default=MODEL, help="a model's name or folder")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    try:
        with open(arguments.file, encoding="utf-8-sig") as file:
            lines = [line.rstrip("\n") for line in file]
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {arguments.file} as UTF-8 text: {error}")

    gpus = torch.cuda.device_count()
    model = Embedder(arguments.model).to(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}" if gpus else "cpu")
    result = reloader.predict(
        model, DataLoader(lines, 32), sort_by=len, out=arguments.out, resume=arguments.resume, dst=0
    )
    if result is not None:
        print(f"{result} in {arguments.out}")


if __name__ == "__main__":
    main()
