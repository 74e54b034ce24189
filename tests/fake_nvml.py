"""A fake libnvidia-ml.so.1, for driving the real `pynvml` binding in a child process.

    nvml = FakeNvml(tmp_path, [FakeCard(), FakeCard(used=30 * GIB, processes={1234: 30 * GIB})])
    subprocess.run([...], env=nvml.env(CUDA_VISIBLE_DEVICES="1"))    # nvml.uuids[1]
    nvml.describe([...])                                             # running children see the change

The loader reads LD_LIBRARY_PATH at start, so the test's own process does not see the library.
"""

import hashlib
import os
import shutil
import subprocess
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

GIB = 2**30
PROHIBITED, EXCLUSIVE = 2, 3
DRIVER_NOT_LOADED, VERSION_MISMATCH = 9, 18
MPS_SERVER = 4000001

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, LOST = 15 };
typedef struct { unsigned pid; unsigned long long memory; unsigned instance[2]; } Process;
typedef struct {
    char uuid[96], name[96];
    long long total, used;
    int utilization, mode, lost, parent, count;
    Process processes[32];
} Card;
typedef struct { int status, count; Card cards[16]; } Machine;

static Machine load(void) {
    Machine m = {0};
    FILE *file = fopen(getenv("FAKE_NVML_CARDS"), "r");
    fscanf(file, "%d", &m.status);
    for (Card *c = m.cards; fscanf(file, " %95[^|]|%95[^|]|%lld %lld %d %d %d %d %d", c->uuid, c->name,
            &c->total, &c->used, &c->utilization, &c->mode, &c->lost, &c->parent, &c->count) == 9; c++, m.count++)
        for (int i = 0; i < c->count; i++)
            fscanf(file, "%u %llu", &c->processes[i].pid, &c->processes[i].memory);
    fclose(file);
    return m;
}
static Card card(size_t handle) { return load().cards[handle - 1]; }

int nvmlInitWithFlags(unsigned flags) { return load().status; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    Machine m = load();
    *count = 0;
    for (int i = 0; i < m.count; i++) *count += m.cards[i].uuid[0] == 'G';
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) {
    if (index >= load().count) return INVALID;
    *handle = index + 1;
    return card(*handle).lost ? LOST : OK;
}
int nvmlDeviceGetHandleByUUID(const char *uuid, size_t *handle) {
    Machine m = load();
    for (*handle = 1; *handle <= m.count; ++*handle)
        if (!strcmp(m.cards[*handle - 1].uuid, uuid)) return OK;
    return NOT_FOUND;
}
int nvmlDeviceGetUUID(size_t h, char *out, unsigned n) { strncpy(out, card(h).uuid, n); return OK; }
int nvmlDeviceGetName(size_t h, char *out, unsigned n) { strncpy(out, card(h).name, n); return OK; }
int nvmlDeviceGetComputeMode(size_t h, int *mode) { *mode = card(h).mode; return OK; }
int nvmlDeviceGetMemoryInfo(size_t h, unsigned long long *out) {
    Card c = card(h);
    out[0] = c.total, out[1] = c.total - c.used, out[2] = c.used;
    return c.total < 0 ? UNSUPPORTED : OK;
}
int nvmlDeviceGetUtilizationRates(size_t h, unsigned *out) {
    Card c = card(h);
    out[0] = c.utilization, out[1] = 0;
    return c.utilization < 0 ? UNSUPPORTED : OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(size_t h, unsigned *count, Process *out) {
    Card c = card(h);
    if (c.count < 0) return UNSUPPORTED;
    unsigned room = *count;
    *count = c.count;
    if (room < c.count) return TOO_SMALL;
    for (int i = 0; i < c.count; i++) out[i] = c.processes[i];
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(size_t h, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(size_t h, unsigned index, size_t *handle) {
    Machine m = load();
    for (*handle = 1; *handle <= m.count; ++*handle)
        if (m.cards[*handle - 1].parent == h - 1 && !index--) return OK;
    return NOT_FOUND;
}
int nvmlDeviceGetMigMode(size_t h, unsigned *now, unsigned *pending) {
    size_t first;
    *now = *pending = nvmlDeviceGetMigDeviceHandleByIndex(h, 0, &first) == OK;
    return card(h).uuid[0] == 'G' ? OK : INVALID;
}
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return OK; }
int nvmlSystemGetProcessName(unsigned pid, char *out, unsigned n) {
    strncpy(out, pid == MPS_SERVER ? "/usr/bin/nvidia-cuda-mps-server" : "pyth\xf6n", n);
    return OK;
}
"""


@dataclass
class FakeCard:
    """None makes the query answer "not supported". List MIG instances (`uuid="MIG-..."`) last."""

    uuid: str | None = None
    name: str = "Fake A100"
    total: int | None = 40 * GIB
    used: int = 0
    utilization: int | None = 0
    processes: dict[int, int | None] | None = field(default_factory=dict)
    mode: int = 0
    lost: bool = False
    parent: int | None = None
    """For a MIG instance, the place of its card."""


class FakeNvml:
    """A machine with its own cards and its own claims, kept under `folder`."""

    def __init__(self, folder: Path, cards: Sequence[FakeCard] = ()) -> None:
        compiler = shutil.which("cc")
        if compiler is None:
            pytest.skip("the fake NVML library needs a C compiler")
        self.folder = folder / "fake-nvml"
        self.claims = self.folder / "claims"
        self.claims.mkdir(parents=True)
        library = self.folder / "libnvidia-ml.so.1"
        command = [compiler, "-w", f"-DMPS_SERVER={MPS_SERVER}", "-shared", "-fPIC", "-o", str(library), "-x", "c", "-"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        self.describe(cards)

    def describe(self, cards: Sequence[FakeCard], status: int = 0) -> None:
        """Replaces the cards. `status` is what starting NVML returns."""
        self.uuids = [
            card.uuid or f"GPU-{uuid.UUID(bytes=hashlib.sha256(bytes([index])).digest()[:16])}"
            for index, card in enumerate(cards)
        ]
        lines = [str(status)]
        for name, card in zip(self.uuids, cards, strict=True):
            count = None if card.processes is None else len(card.processes)
            numbers = [card.total, card.used, card.utilization, card.mode, int(card.lost), card.parent, count]
            numbers += [number for process in (card.processes or {}).items() for number in process]
            lines.append(f"{name}|{card.name}|" + " ".join(str(-1 if n is None else n) for n in numbers))
        (self.folder / "cards.new").write_text("\n".join(lines) + "\n", errors="surrogateescape")
        (self.folder / "cards.new").replace(self.folder / "cards")

    def env(self, **extra: str) -> dict[str, str]:
        """The whole environment for a child that is to see these cards."""
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        libraries = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")]))
        own = {
            "LD_LIBRARY_PATH": libraries,
            "FAKE_NVML_CARDS": str(self.folder / "cards"),
            "RUNNER_CLAIMS_DIR": str(self.claims),
        }
        return inherited | own | extra
