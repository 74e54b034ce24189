"""The cards as torch numbers them. Reading their properties starts the driver, but creates no context."""

import contextlib
import dataclasses
import os

from runner.device import nvml
from runner.device.nvml import Card
from runner.spelling import GROUP


def why_unavailable() -> str | None:
    """Why torch can use no card, or None when it can."""
    import torch

    if torch.backends.cuda.is_built():
        # CUDA's default is fastest first. This makes an index mean the same card to CUDA as to NVML.
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        if torch.cuda.is_available():
            return None
    try:
        cards = nvml.cards()
    except nvml.NvmlError as error:
        return str(error)
    if not cards:
        return nvml.why_none()
    return _unusable(cards[0])[0]


def _unusable(card: Card) -> tuple[str, str]:
    """Why torch cannot use a card that the driver shows, and the remedy."""
    import torch

    cause, newest = f"{card.name} is visible, but torch {torch.__version__}", nvml.newest_cuda()
    install = f"a torch built for CUDA{f' {newest} or older' if newest else ''} (https://pytorch.org/get-started)"
    if not torch.backends.cuda.is_built() or torch.version.hip:
        return f"{cause} was built without CUDA", f"Install {install}"
    cause += f" cannot start CUDA {torch.version.cuda}"
    if newest is None:
        return f"{cause}; the driver may be too old for it", f"Update the driver, or install {install}"
    if int(newest.partition(".")[0]) < int(str(torch.version.cuda).partition(".")[0]):
        return f"{cause}, as the driver supports only {newest}", f"Update the driver, or install {install}"
    return cause, "For CUDA's own error, run: python -c 'import torch; torch.cuda.init()'"


def idle_card_warning() -> str | None:
    """For a run that falls back to the CPU: what to say if the machine has a card that was meant to be used."""
    try:
        cards = nvml.cards()
    except nvml.MismatchError as error:
        cause, remedy = str(error), "Restart the machine, to load the driver that was installed"
    except nvml.NvmlError:  # A cluster's CPU nodes often have the library and no driver.
        return None
    else:
        if not cards:
            return None
        cause, remedy = _unusable(cards[0])
    return f"Training on the CPU: {cause}.\n  {remedy}\n  {GROUP}device=cpu takes the CPU without this warning."


def cards() -> list[Card]:
    """torch's cards, each with NVML's reading of the card that has the same UUID."""
    import torch

    torch.cuda.init()  # Until then, torch's count is a guess made through NVML.
    known = [torch.cuda.get_device_properties(ordinal) for ordinal in range(torch.cuda.device_count())]
    uuids = [str(properties.uuid).removeprefix("GPU-") for properties in known]
    visible: list[Card] = []
    with contextlib.suppress(nvml.NvmlError):  # ROCm and Jetson have none. Claims still spread the runs.
        visible = nvml.cards()
    by_uuid = {card.uuid[4:]: card for card in visible}  # torch leaves out "GPU-" and "MIG-".
    if unmatched := [uuid for uuid in uuids if uuid not in by_uuid]:
        if visible and visible[0].uuid.startswith("MIG-"):  # CUDA may give an instance the UUID of its card.
            by_uuid |= dict(zip(unmatched, visible, strict=False))
        else:
            with contextlib.suppress(nvml.NvmlError):  # CUDA may have started earlier, with another visible set.
                by_uuid |= {card.uuid[4:]: card for card in nvml.whole_cards()}
    found = []
    for ordinal, (uuid, properties) in enumerate(zip(uuids, known, strict=True)):
        own = f"GPU-{uuid}" if uuids.count(uuid) == 1 else f"GPU-{uuid}-{ordinal}"  # Claims must tell them apart.
        card = by_uuid.get(uuid) or Card(ordinal, own, "", total=properties.total_memory)
        # A run records torch's name for its card, which is not always NVML's.
        found.append(dataclasses.replace(card, index=ordinal, name=properties.name or card.name))
    return found
