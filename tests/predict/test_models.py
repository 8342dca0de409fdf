"""Real models on several ranks, in memory and on disk, beside one process."""

import functools
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from reloader import ReloaderError, predict
from tests.ranks.harness import die
from tests.support import import_library, on_ranks, outcomes, plain

transformers = import_library("transformers")
TEXTS = ["A loader", "gives each sample", "once", "on any number of ranks, and", "in order", "A loader", "A loader"]


@functools.cache
def pretrained(cls, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if "gpt" in name else "right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return cls.from_pretrained(name), functools.partial(tokenizer, padding=True, return_tensors="pt")


def generation():
    def step(model, batch):
        return model.generate(**batch, do_sample=True, max_new_tokens=3, pad_token_id=50256)[:, -3:]

    model, collate = pretrained(transformers.AutoModelForCausalLM, "distilbert/distilgpt2")
    return model, DataLoader(TEXTS, 2, collate_fn=collate), step


def embeddings():
    model, collate = pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    return model, DataLoader(TEXTS, 2, collate_fn=collate), None


def images():
    return DataLoader(torch.rand(7, 3, 32, 32, generator=torch.Generator().manual_seed(0)), 2)


def detection():
    def step(model, batch):
        output = model(batch)
        scores = output.logits.softmax(-1)[..., 0]
        return [
            {"boxes": boxes[each > each.mean()], "scores": each[each > each.mean()]}
            for boxes, each in zip(output.pred_boxes, scores)
        ]

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return (
        transformers.YolosForObjectDetection(
            transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=9, **sizes)
        ),
        images(),
        step,
    )


def segmentation():
    config = transformers.SegformerConfig(
        hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, depths=[1] * 4, decoder_hidden_size=8
    )
    return transformers.SegformerForSemanticSegmentation(config), images(), None


@pytest.mark.parametrize("task", [generation, embeddings, detection, segmentation])
def test_several_ranks_and_a_killed_job_equal_one_process(task):
    model, loader, step = task()

    def job(step=step, **options):
        return plain(
            [
                dict(row) if isinstance(row, dict) else row
                for row in predict(model, loader, step=step, seed=1, **options)
            ]
        )

    def killed(rank):
        calls = itertools.count()
        model.register_forward_hook(lambda *_: die() if next(calls) == (4 if task is generation else 1) else None)
        job(out="out")

    expected = job()
    assert len(expected) == 7 and (task is not generation or expected[5] != expected[6])
    assert on_ranks(2, lambda _: job()) == [expected] * 2
    assert isinstance(outcomes(1, killed)[0], ChildProcessError)
    assert on_ranks(3, lambda _: job(out="out", resume=True)) == [expected] * 3


def test_a_language_models_cache_is_refused_with_a_step_that_works():
    model, loader, _ = generation()
    with pytest.raises(ReloaderError, match="step=") as error:
        predict(model, loader)
    assert len(predict(model, loader, step=eval(str(error.value).rpartition("step=")[2]), limit_batches=1)) == 2
