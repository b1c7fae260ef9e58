"""Wrote this folder, with commit dd70693's `src` and today's `tests` on PYTHONPATH, from an empty working folder.

The runs name their backbones by that folder, which is gone, so the tests say where they are now.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tiny_backbones import WORDS, save, save_sentence_model

import flatshot as fs

HERE = Path(__file__).parent
CASES = [("bert", 1), ("sentences", 0), ("vit", 0), ("convnext", 0), ("swin", 0), ("mae", 0), ("cls-sentences", 0)]

torch.manual_seed(0)
rows = [(f"{word} {other} " * length, word) for word in WORDS for length, other in enumerate(WORDS[:3], 1)]
pd.DataFrame(rows, columns=["say", "intent"]).to_csv(HERE / "texts.csv", index=False)
images = np.random.default_rng(0).random((6, 1, 8, 16), np.float32)
answers = {}
for name, blocks in CASES:
    if name.endswith("sentences"):
        save_sentence_model(name, "cls" if name.startswith("cls") else "mean")
    else:
        save(name)
    if is_text := name == "bert" or name.endswith("sentences"):
        source, options = shutil.copy(HERE / "texts.csv", "."), {"text": "say", "target": "intent"}
    else:
        source, options = "digits", {}
    data = fs.datasets.load(source, backbone=name, backbone_blocks=blocks, ways=2, **options)
    width = data.train.origin.inputs["backbone"]["shape"][-1]
    made = fs.backbones.last_blocks(str(Path(name).resolve()), 1, 2, width=2) if blocks else None
    learner = fs.Learner(made or fs.backbones.adapter(width, 2, width=2), "proto-maml", engine=fs.Engine("plain"))
    learner.fit(data.train, steps=3, meta_batch=2)
    learner.save(HERE / name / "run")
    shutil.copytree(name, HERE / name / "backbone")
    if name in ("swin", "mae", "cls-sentences"):
        continue
    predictor = learner.adapt(source) if is_text else learner.adapt(images, [0, 0, 0, 1, 1, 1])
    predictor.save(HERE / name / "predictor")
    answers[name] = {
        "probabilities": predictor.predict_proba(WORDS[:2] if is_text else images[::3]).tolist(),
        "accuracy": learner.evaluate(data.test, 8).accuracy,
    }
(HERE / "answers.json").write_text(json.dumps(answers) + "\n")
