"""Optimizers that torch lacks."""

from monai_ext.optimizers.muon import ConvMuon

__all__ = ["ConvMuon"]
