"""Tools for testing a batch norm, this one or any other."""

from sparsebn.testing.promotion import PromotionCase, assert_dtype_promotion, promotion_cases
from sparsebn.testing.reference import Reference, reference_batch_norm
from sparsebn.testing.registrations import Registration, paddle_registration, registration

__all__ = [
    "PromotionCase",
    "Reference",
    "Registration",
    "assert_dtype_promotion",
    "paddle_registration",
    "promotion_cases",
    "reference_batch_norm",
    "registration",
]
