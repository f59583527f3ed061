import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.corpora import (
    opened,
    run_prepare,
    sample,
    seeded,
    sentences,
    stored,
    write_jsonl,
    write_megatron,
)
from trainer.data import store
from trainer.data.store import Store, describe
from trainer.errors import UserError

documents = st.lists(st.lists(st.integers(0, 127), min_size=1, max_size=9), min_size=1, max_size=9)


@pytest.mark.parametrize(
    ("name", "facts", "start"),
    [
        ("openwebtext_text", ("uint16", 1000, 1_361_845, 4999), [32, 2153, 4994, 802, 1732]),
        ("ag_news_targets", ("int32", 100, 244, 199_808), [126148, 2, 126148, 2]),
    ],
)
def test_megatrons_own_files(name, facts, start):
    prefix = sample(f"{name}_document")
    described = describe(prefix + ".bin")
    assert tuple(described[key] for key in ("dtype", "documents", "tokens", "largest_id")) == facts
    assert Store(prefix).tokens(0, len(start)).tolist() == start


@seeded
@given(documents, st.sampled_from(list(store.TYPES.values())))
def test_every_type_round_trips_and_our_index_is_the_same(tmp_path_factory, documents, dtype):
    prefix = write_megatron(tmp_path_factory.getbasetemp() / "trip", documents, dtype)
    assert stored(prefix) == documents
    lengths = io.BytesIO(np.array([len(d) for d in documents], "<i4").tobytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "CHUNK", 2)
        store.write_index(index := io.BytesIO(), lengths, np.dtype(dtype), fields=1)
    assert index.getvalue() == Path(f"{prefix}.idx").read_bytes()


@seeded
@given(documents, st.sampled_from([".bin", ".idx"]), st.integers(-60, 9).filter(bool))
def test_a_file_cut_or_lengthened_is_refused(tmp_path_factory, documents, suffix, change):
    assume((suffix, change) != (".idx", len(documents)))  # which is a table of modes
    prefix = write_megatron(tmp_path_factory.getbasetemp() / "hurt", documents)
    content = Path(prefix + suffix).read_bytes()
    Path(prefix + suffix).write_bytes(content[:change] if change < 0 else content + bytes(change))
    with pytest.raises(UserError, match=f"hurt{suffix}"):
        Store(prefix)


def test_damage_to_any_byte_of_an_index_is_found(tmp_path):
    prefix = write_megatron(tmp_path / "hurt", [[1, 2, 3], [4], [5, 6]])
    index = Path(f"{prefix}.idx").read_bytes()
    for at in range(len(index)):
        Path(f"{prefix}.idx").write_bytes(index[:at] + bytes([index[at] ^ 0x88]) + index[at + 1 :])
        with pytest.raises(UserError, match="hurt"):
            Store(prefix).verify()


def with_table(prefix, table, modes=b""):
    """Four sequences, whose index has this table of documents."""
    write_megatron(prefix, [np.arange(size) for size in (40, 50, 60, 70)])
    index = Path(f"{prefix}.idx").read_bytes()
    tail = struct.pack("<Q", len(table)) + index[34:-40] + np.array(table, "<i8").tobytes()
    Path(f"{prefix}.idx").write_bytes(index[:26] + tail + modes)
    return str(prefix)


@pytest.mark.parametrize(
    ("table", "modes"),
    [
        ([0], b""),
        ([], b""),
        ([0, 1], b""),
        ([0, 1, 2, 3], b""),
        ([1, 2, 3, 4], b""),
        ([0], bytes(4)),
    ],
)
def test_an_unfinished_table_of_documents_gives_a_document_a_sequence(tmp_path, table, modes):
    prefixes = with_table(tmp_path / "a", table, modes), with_table(tmp_path / "b", range(5))
    assert [Store(prefixes[0]).document_start(n) for n in range(5)] == [0, 40, 90, 150, 220]
    odd, whole = (opened(tmp_path, prefix, data__split="3,1") for prefix in prefixes)
    assert (odd.identity, len(odd.validation)) == (whole.identity, len(whole.validation))


def test_indexes_that_cannot_be_trained_on_are_named(tmp_path):
    prefix = with_table(tmp_path / "a", range(5), modes=b"\0\1\0\0")
    with pytest.raises(UserError, match="multimodal"):
        Store(prefix).verify()
    index = Path(f"{prefix}.idx").read_bytes()
    for name, content in {"fairseq": index[:26] + index[34:82], "lazy": b"TNTIDX\0\0"}.items():
        Path(f"{prefix}.idx").write_bytes(content)
        with pytest.raises(UserError, match=name):
            Store(prefix)


def test_our_own_tokens_have_a_checksum(tmp_path):
    run_prepare(write_jsonl(tmp_path / "a.jsonl", ["one"]), tmp_path / "out")
    (tmp_path / "out.bin").write_bytes(np.array([*b"two", 256], "<u2").tobytes())
    with pytest.raises(UserError, match="fails its checksum"):
        Store(str(tmp_path / "out")).verify()


def test_large_ids_and_offsets(tmp_path):
    lengths = io.BytesIO(np.array([2**30, 2**30, 5, 2], "<i4").tobytes())
    with open(tmp_path / "big.idx", "wb") as index:
        store.write_index(index, lengths, store.token_type(200_000), fields=1)
    with open(tmp_path / "big.bin", "wb") as tokens:
        tokens.seek(4 * (2**31 + 5))  # a hole, which takes no disk
        tokens.write(np.array([65_536, 199_999], "<i4").tobytes())
    big = Store(str(tmp_path / "big"))
    assert (big.document_start(3), big.token_count) == (2**31 + 5, 2**31 + 7)
    assert big.sequences(3, 4)[0].tolist() == [65_536, 199_999]


def test_a_description_of_other_data_or_a_newer_format_is_refused(tmp_path):
    run_prepare(write_jsonl(tmp_path / "a.jsonl", ["one"]), tmp_path / "out")
    path = tmp_path / "out.meta.json"
    description = json.loads(path.read_text())
    for change, message in (({"tokens": 9}, "does not describe"), ({"format": 2}, "newer")):
        path.write_text(json.dumps(description | change))
        with pytest.raises(UserError, match=message):
            Store(str(tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_megatron_core_and_we_read_each_other(tmp_path):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

    texts = sentences(50)
    run_prepare(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "ours")
    theirs = IndexedDataset(str(tmp_path / "ours"))
    assert [theirs[i].tolist() for i in range(len(theirs))] == [[*t.encode(), 256] for t in texts]
    assert theirs.document_indices.tolist() == list(range(51))

    builder = IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype=np.int32)
    builder.add_document(torch.tensor([1, 2, 70_000]), [2, 1])
    builder.add_document(torch.tensor([4]), [1])
    builder.finalize(str(tmp_path / "theirs.idx"))
    assert stored(tmp_path / "theirs") == [[1, 2], [70_000], [4]]
    ours = Store(str(tmp_path / "theirs"))
    assert (ours.documents, ours.document_start(1)) == (2, 3)

    builder = IndexedDatasetBuilder(str(tmp_path / "modes.bin"), dtype=np.int32, multimodal=True)
    builder.add_item(torch.tensor([5, 6]))  # and no end_document
    builder.finalize(str(tmp_path / "modes.idx"))
    Store(str(tmp_path / "modes")).verify()
    assert (stored(tmp_path / "modes"), Store(str(tmp_path / "modes")).documents) == ([[5, 6]], 1)
