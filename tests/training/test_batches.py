from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from grpedge.data import Sample
from grpedge.geometry import Canvas
from grpedge.graph.card import Card
from grpedge.pictures import read_picture
from grpedge.preprocess import Preprocessing, gamma_for_mean, to_canvas, to_rgb_planes
from grpedge.training.batches import Batches
from grpedge.training.pieces import Piece, PieceReader, pieces_of
from grpedge.training.recipe import Augmentation, Recipe

CARD = Card(("a", "b"), (), Canvas(64, 64), Preprocessing())
STILL = Recipe(epochs=2, batch=1, augmentation=Augmentation(mosaic=0, flip=0, scale=0, stretch=0, translate=0, light=0))


def sample_of(path, pixels, *boxes):
    cv2.imwrite(str(path), pixels)
    return Sample(
        path, pixels.shape[1], pixels.shape[0], np.array(boxes, float).reshape(-1, 4), np.zeros(len(boxes), np.int64)
    )


@pytest.mark.parametrize(("shape", "dtype"), [((200, 200, 3), np.uint8), ((130, 130), np.uint16), ((64, 64), np.uint8)])
def test_training_sees_what_detection_sees(tmp_path, shape, dtype):
    levels = np.random.default_rng(0).random(shape) ** 3 * np.linspace(0.2, 1, shape[-1])
    sample = sample_of(tmp_path / "a.png", (levels * np.iinfo(dtype).max).astype(dtype), (0, 0, shape[1] / 2, shape[0]))
    batch = Batches([Piece(sample)], PieceReader(CARD), CARD.size, STILL, 0)[0]
    expected = to_rgb_planes(to_canvas(read_picture(sample.path), CARD.size, CARD.preprocessing))
    assert np.abs(batch.canvas()[0].numpy() - expected).max() <= 0.51 / 255
    assert batch.boxes_xyxy.tolist() == [[0, 0, 32, 64]]


def test_processes_share_out_the_batch_of_a_single_one(spots):
    def batch(*share, seed=0):
        return Batches(
            pieces_of(spots.split("train"), CARD), PieceReader(CARD), CARD.size, Recipe(batch=4), seed, *share
        )[5]

    for rank in (0, 1):
        assert torch.equal(batch(rank, 2).pixels, batch().pixels[rank::2])
    assert not torch.equal(batch(seed=1).pixels, batch().pixels)


def test_the_canvas_grows_to_the_models_size(spots):
    card = replace(CARD, size=Canvas(160, 320))
    batches = Batches(
        pieces_of(spots.split("train"), card), PieceReader(card), card.size, Recipe(epochs=1000, first_size=0.6), 0
    )
    assert [tuple(batches[step].pixels.shape[1:3]) for step in (0, 500, 900)] == [(96, 192), (128, 256), (160, 320)]
    assert batches.work_done(0) == 0 < batches.work_done(500) < 0.5 < batches.work_done(1000) == 1


def test_every_good_part_gets_its_turn(tmp_path):
    boxes = [[(0, 0, 9, 9)]] + [[]] * 5
    samples = [sample_of(tmp_path / f"{i}.png", np.full((64, 64), i, np.uint8), *each) for i, each in enumerate(boxes)]
    card = replace(CARD, preprocessing=Preprocessing(gamma=1.0))
    batches = Batches(pieces_of(samples, card), PieceReader(card), card.size, replace(STILL, epochs=30), 0)
    shown = [batches[step].pixels.max().item() for step in range(len(batches))]
    assert (len(shown), shown.count(0), len(set(shown))) == (60, 30, 6)


def test_the_cache_does_not_grow_with_the_set(spots):
    reader, pieces = PieceReader(CARD, cache_bytes=3 * 64 * 64), pieces_of(spots.samples, CARD)
    first = [reader.view(piece) for piece in pieces]
    assert sum(reader.view(piece) is view for piece, view in zip(pieces, first, strict=True)) == 3


def test_tiles_keep_a_pinhole_at_full_size_under_the_whole_frames_gamma(tmp_path):
    pixels = np.full((300, 500), 60, np.uint8)
    pixels[:, 300:], pixels[100:103, 200:203] = 160, 255
    card = replace(CARD, training={"tiled": True, "scale": 1.0})
    pieces = pieces_of([sample_of(tmp_path / "a.png", pixels, (200, 100, 203, 103))], card)
    holding = [piece for piece in pieces if not piece.sample.good]
    assert len(pieces) == 60 and holding
    for piece in holding:
        view = PieceReader(card).view(piece)
        left, top, right, bottom = view.boxes_xyxy[0].astype(int)
        assert (view.pixels[top:bottom, left:right] == 255).sum() == 9
        assert view.pixels.min() == round(255 * (60 / 255) ** gamma_for_mean(pixels.mean() / 255))
    batches = Batches(pieces, PieceReader(card), card.size, STILL, 0)
    assert batches.per_epoch == 2 * len(holding)
    assert sum(len(batches[step].class_ids) for step in range(batches.per_epoch)) == len(holding)
