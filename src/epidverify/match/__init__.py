"""Pairing images with beams."""

from epidverify.match.content import ContentSimilarity
from epidverify.match.join import combine, dose_of
from epidverify.match.matching import match_images
from epidverify.match.result import BeamMatch, Delivery, Matching, PlanMatch, Unmatched

__all__ = [
    "BeamMatch",
    "ContentSimilarity",
    "Delivery",
    "Matching",
    "PlanMatch",
    "Unmatched",
    "combine",
    "dose_of",
    "match_images",
]
