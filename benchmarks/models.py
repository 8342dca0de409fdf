"""Ordered prediction with pretrained models on two processes, where the model dominates."""

import pydoc_data.topics
import runpy

import timm
import torch
import torch.distributed as dist
from sentence_transformers import SentenceTransformer
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

import reloader
from benchmarks.measure import FLOOR, OURS, Row, drain, race
from benchmarks.predicting import OneByOne, compare
from tests.support import ROOT

RANKS = 2


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True)

    def forward(self, batch):
        return {"logits": self.network(batch[0])}


def rows():
    example = runpy.run_path(str(ROOT / "examples/embed_text.py"))
    embedder, peer = example["Embedder"]().eval(), SentenceTransformer(example["MODEL"], device="cpu")
    # Paragraphs of the Python language reference, which comes with Python.
    texts = [" ".join(text.split()) for topic in pydoc_data.topics.topics.values() for text in topic.split("\n\n")]
    texts = [text for text in texts if text][::3][:1024]
    loader, share = DataLoader(texts, 32), texts[dist.get_rank() :: RANKS]
    by_length = sorted(texts, key=len)

    def sentence_transformers():
        dist.all_gather_object([None] * RANKS, peer.encode(share, batch_size=32))

    @torch.inference_mode()
    def floor():
        drain(embedder(by_length[at : at + 32]) for at in range(32 * dist.get_rank(), len(texts), 32 * RANKS))

    contestants = {
        OURS: lambda: reloader.predict(embedder, loader, sort_by=len),
        "input order": lambda: reloader.predict(embedder, loader),
        "sentence-transformers": sentence_transformers,
        FLOOR: floor,
    }
    times = race(contestants, 3)
    yield Row(f"MiniLM on {len(texts):,} paragraphs, `sort_by=len`", {k: times[k] for k in (OURS, "input order")})
    yield Row("The same, beside a peer that sorts", {k: v for k, v in times.items() if k != "input order"})

    photos = [torch.tensor(photo).permute(2, 0, 1) / 255 for photo in load_sample_images().images]
    crops = [
        photo[:, y : y + 224, x : x + 224] for photo in photos for y in range(0, 200, 25) for x in range(0, 400, 25)
    ]
    yield compare("ResNet-18 on 256 photo crops", Classifier().eval(), DataLoader(OneByOne(crops), batch_size=16))
