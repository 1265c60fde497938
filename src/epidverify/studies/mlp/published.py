"""The measures and the mean pass rates of Mahdavi et al., from its tables 1 and 2."""

from epidverify.core.criteria import GammaCriteria

THRESHOLD_PERCENT = 5.0
GRIDS_MM = (10, 8, 6, 4, 2, 1)
CRITERIA = tuple(
    GammaCriteria(dose_percent=percent, distance_mm=mm, threshold_percent=THRESHOLD_PERCENT, local=local)
    for local in (False, True)
    for percent, mm in ((3, 2), (2, 2), (1, 1))
)

# By site and grid, in the order of CRITERIA.
PASS_PERCENT = {
    "prostate": {
        10: (96.2, 94.4, 86.4, 92.5, 73.5, 61.4),
        8: (95.7, 94.0, 86.1, 91.9, 73.1, 60.5),
        6: (95.5, 93.3, 85.9, 91.5, 72.5, 59.9),
        4: (95.2, 93.0, 85.8, 91.1, 72.1, 58.8),
        2: (95.0, 92.5, 85.4, 90.8, 71.7, 56.4),
        1: (94.6, 92.1, 85.0, 90.5, 71.5, 55.0),
    },
    "nasopharynx": {
        10: (95.5, 93.5, 81.4, 91.5, 72.5, 60.4),
        8: (95.2, 93.1, 80.5, 91.2, 72.1, 59.5),
        6: (94.7, 92.5, 78.9, 90.7, 71.5, 58.9),
        4: (94.3, 92.1, 77.8, 90.3, 71.1, 57.8),
        2: (94.1, 91.7, 75.4, 90.1, 70.7, 55.4),
        1: (94.0, 91.5, 75.0, 90.0, 70.5, 54.0),
    },
}
