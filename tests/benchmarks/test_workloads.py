"""The benchmarks' workloads and readers of data."""

import gzip

import pytest
import torch

from benchmarks import data
from benchmarks.race import pretrained, workloads

pytestmark = pytest.mark.float32


def test_the_decoders_text_is_longer_than_any_run_and_its_targets_are_the_next_bytes():
    workload = workloads.source_code("decoder", 8, tokens=32_768, budget=120)
    inputs, targets = workload.train
    assert len(inputs) > 1.5 * workload.batch_size * workload.budget
    assert torch.equal(inputs[:99, 1:], targets[:99, :-1])
    assert workload.validation[0].shape == (256, 64)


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
