"""Device memory, counted on `meta`, where tensors of any size cost nothing."""

import weakref

from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda.state import tensors_in


class PeakBytes(TorchDispatchMode):
    """Notes the most bytes that the `meta` tensors made inside it hold at once. A kernel's workspace is not seen.

    Torch's Python layer treats `meta` as it does any device that is not the CPU. This needs no `install`.
    """

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {tensor.untyped_storage() for tensor in tensors_in([args, kwargs])}
        for storage in {tensor.untyped_storage() for tensor in tensors_in(result) if tensor.is_meta} - given:
            self._alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self._alive.values()))
        return result
