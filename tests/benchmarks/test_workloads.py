"""The benchmarks' models, augmentation and readers of data."""

import gzip

import pytest
import torch

from benchmarks import data, models
from benchmarks.race import pretrained, workloads

pytestmark = pytest.mark.float32


def test_llama_is_causal_and_knows_the_order_of_its_tokens():
    model, ids = models.llama(vocabulary=9, depth=1), torch.tensor([[1, 2, 3, 4], [2, 1, 3, 5]])
    logits = model(ids)
    torch.testing.assert_close(model(ids[:, :3]), logits[:, :3])
    assert not torch.allclose(logits[0, 2], logits[1, 2], atol=1e-3)


def test_augmentation_moves_and_mirrors_each_image():
    image = torch.zeros(1, 1, 9, 9)
    image[..., 4, 2] = 1
    moved = workloads.shift_and_flip(image.expand(999, -1, -1, -1), torch.Generator())
    assert (moved.sum((1, 2, 3)) == 1).all()
    places = {(row, column) for _, _, row, column in moved.nonzero().tolist()}
    assert places == {(row, column) for row in range(2, 7) for column in range(9)}


LABELS = b"\0\0\x08\x01\0\0\0\x05abcde"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LABELS[:-2], "has 3 bytes of data"),
        (LABELS[:6], "is not an IDX file"),
        (gzip.compress(LABELS, mtime=0)[:-9], "is damaged"),
    ],
    ids=["data", "header", "gzip"],
)
def test_a_truncated_idx_file_is_refused(content, message, tmp_path):
    (tmp_path / "labels").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        data.read_idx(tmp_path, "labels")


def test_banking77_keeps_quoted_commas_and_line_breaks(tmp_path):
    (tmp_path / "test.csv").write_bytes(b'text,category\r\n"a, b\r\nc",card\r\nd,fee\r\n')
    assert data.banking77(tmp_path, "test") == (["a, b\nc", "d"], ["card", "fee"])
    (tmp_path / "test.csv").write_text("text;category\na;card\n")
    with pytest.raises(ValueError, match="comma-separated"):
        data.banking77(tmp_path, "test")


def test_the_text_classifier_ignores_padding():
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    model = pretrained.TextClassifier(BertModel(config), 3).eval()
    torch.testing.assert_close(model(torch.tensor([[4, 5, 0, 0]])), model(torch.tensor([[4, 5]])))
