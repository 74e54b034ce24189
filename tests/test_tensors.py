import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from runner.tensors import as_bytes, detach, map_tensors, nbytes, to_cpu, to_device, to_numpy

Pair = namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    derived: int = dataclasses.field(init=False, default=0)


class Encoding(UserDict):
    """Like Hugging Face's BatchEncoding: extra state, keys as attributes, a `to` that works in place."""

    def __init__(self, data, words):
        super().__init__(data)
        self.words = words

    def __getattr__(self, name):
        try:
            return self.__dict__["data"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.data.items()}
        return self


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Table(MutableMapping):
    def __init__(self, table):
        self.table = table

    def __getitem__(self, key):
        return self.table[key]

    def __setitem__(self, key, value):
        self.table[key] = value

    def __delitem__(self, key):
        del self.table[key]

    def __iter__(self):
        return iter(self.table)

    def __len__(self):
        return len(self.table)


CONTAINERS = {
    "list": (lambda x: [x, "a"], lambda c: c[0]),
    "tuple": (lambda x: (x, None), lambda c: c[0]),
    "dict": (lambda x: {"x": x, "n": 1}, lambda c: c["x"]),
    "nested": (lambda x: {"a": [(Pair({"x": x}, 1),)]}, lambda c: c["a"][0][0].x["x"]),
    "named tuple": (lambda x: Pair(x, 3), lambda c: c.x),
    "torch result": (lambda x: torch.return_types.max([x, x]), lambda c: c.values),
    "dataclass": (Frozen, lambda c: c.x),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda c: c.x),
    "deque": (lambda x: deque([x], maxlen=2), lambda c: c[0]),
    "ordered dict": (lambda x: OrderedDict(x=x), lambda c: c["x"]),
    "default dict": (lambda x: defaultdict(list, x=x), lambda c: c["x"]),
    "attribute dict": (lambda x: Attributes(x=x), lambda c: c.x),
    "encoding": (lambda x: Encoding({"x": x}, ["a"]), lambda c: c.x),
    "read-only mapping": (lambda x: MappingProxyType({"x": x}), lambda c: c["x"]),
    "own mapping": (lambda x: Table({"x": x}), lambda c: c["x"]),
}


@pytest.mark.parametrize(("wrap", "unwrap"), CONTAINERS.values(), ids=CONTAINERS)
def test_containers_keep_their_type_and_the_input_is_unchanged(wrap, unwrap):
    x = torch.arange(3.0)
    data = wrap(x)
    doubled, moved, arrays = map_tensors(lambda t: t * 2, data), to_device(data, "meta"), to_numpy(data)
    assert type(doubled) is type(moved) is type(arrays) is type(data)
    assert torch.equal(unwrap(doubled), x * 2)
    assert unwrap(moved).is_meta
    assert isinstance(unwrap(arrays), np.ndarray)
    assert nbytes(data) == 12
    assert unwrap(data) is x


def test_containers_keep_their_own_state():
    state = torch.nn.BatchNorm1d(2).state_dict()
    assert to_cpu(state)._metadata == state._metadata
    assert to_cpu(Encoding({}, ["a"])).words == ["a"]
    assert to_cpu(defaultdict(list)).default_factory is list
    assert to_cpu(deque(maxlen=2)).maxlen == 2


def test_other_values_pass_through():
    model = torch.nn.Linear(1, 1)
    values = ["text", b"bytes", 1, None, np.ones(2), Frozen, range(3), model]
    assert all(a is b for a, b in zip(to_device(values, "meta"), values, strict=True))
    assert not model.weight.is_meta
    assert type(to_cpu(torch.Size([1, 2]))) is torch.Size


def test_a_batch_class_is_moved_by_its_own_method():
    class Batch:
        def __init__(self, x):
            self.x = x

        def to(self, device):
            return Batch(self.x.to(device))

    assert to_device([Batch(torch.ones(1))], "meta", non_blocking=True)[0].x.is_meta


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    moved = to_device(packed, "meta")
    assert type(moved) is PackedSequence
    assert [part.device.type for part in moved] == ["meta", "cpu", "meta", "meta"]
    output, _ = torch.nn.GRU(2, 5).double()(map_tensors(torch.Tensor.double, packed))
    assert output.data.shape == (4, 5)
    assert to_numpy(packed).batch_sizes.tolist() == [2, 1, 1]
    assert nbytes(packed) == 4 * 2 * 4 + (3 + 2 + 2) * 8


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.bfloat16, np.float32),
        (torch.float8_e4m3fn, np.float32),
        (torch.float16, np.float16),
        (torch.int64, np.int64),
    ],
)
def test_to_numpy_keeps_values(dtype, expected):
    array = to_numpy(torch.tensor([1.0, -2.0], requires_grad=True).to(dtype))
    assert array.dtype == expected
    assert array.tolist() == [1, -2]


def test_to_numpy_takes_sparse_and_conjugated_tensors():
    assert to_numpy(torch.eye(2).to_sparse()).tolist() == [[1, 0], [0, 1]]
    assert to_numpy(torch.tensor([1j]).conj()).tolist() == [-1j]


def test_detach_lets_a_recurrent_state_outlive_its_graph():
    lstm, state = torch.nn.LSTM(2, 3), None
    for _ in range(2):
        output, attached = lstm(torch.ones(4, 1, 2), state)
        output.sum().backward()
        state = detach(attached)
    assert torch.equal(state[1], attached[1])
    assert not state[1].requires_grad


def test_nbytes_counts_a_storage_once_and_whole():
    x = torch.zeros(100)
    assert nbytes([x, x[10:20], x.view(10, 10), {"again": x}]) == 400
    assert nbytes(x[:1]) == 400
    assert nbytes([x, x.clone()]) == 800
    assert nbytes(torch.zeros(1).expand(1000)) == 4
    assert nbytes([torch.zeros(9, device="meta"), torch.nn.LazyLinear(3).weight, "text"]) == 0


@pytest.mark.filterwarnings("ignore:Sparse")
def test_nbytes_of_sparse_tensors_is_what_they_store():
    indices, values = torch.tensor([[0, 5, 5], [1, 2, 2]]), torch.ones(3)
    assert nbytes(torch.sparse_coo_tensor(indices, values, (1000, 1000))) == 6 * 8 + 3 * 4
    csr = torch.sparse_csr_tensor(torch.tensor([0, 1, 3]), torch.tensor([0, 1, 2]), values, (2, 1000))
    assert nbytes(csr) == 6 * 8 + 3 * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_graphs_are_moved_and_measured():
    from torch_geometric.data import Batch, Data, HeteroData

    edges = torch.tensor([[0, 1], [1, 2]])
    graph = Data(x=torch.ones(3, 4), edge_index=edges, name="g")
    mixed = HeteroData()
    mixed["user"].x = torch.ones(3, 4)
    mixed["user", "knows", "user"].edge_index = edges
    assert nbytes(graph) == nbytes(mixed) == 48 + 32
    assert nbytes([graph, mixed]) == 2 * 48 + 32

    moved, moved_mixed = to_device((graph, mixed), "meta")
    assert (type(moved), type(moved_mixed), moved.name) == (Data, HeteroData, "g")
    assert moved.x.is_meta and moved_mixed["user", "knows", "user"].edge_index.is_meta
    assert not graph.x.is_meta and not mixed["user"].x.is_meta

    batch = detach(Batch.from_data_list([graph, graph]))
    assert batch.num_graphs == 2
    assert torch.equal(batch[1].edge_index, edges)
    assert to_device(Batch.from_data_list([mixed, mixed]), "meta")["user"].batch.is_meta


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0)[::2],
        torch.arange(6.0)[::6],
        torch.arange(6).view(2, 3).T,
        torch.tensor([1j]).conj(),
        torch.ones(0),
    ],
    ids=["strided", "one of a stride", "transposed", "conjugated", "empty"],
)
def test_as_bytes_gives_the_values_in_order_whatever_their_strides(tensor):
    assert bytes(as_bytes(tensor).tolist()) == to_numpy(tensor).tobytes()
