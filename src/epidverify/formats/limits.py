"""The largest inputs that are read. Each is checked before the memory is taken; docs/dicom.md lists them."""

MIB = 2**20

FILES = 200_000
ZIP_BYTES = 20_000 * MIB
ZIP_DEPTH = 3
FILE_BYTES = {"plan": 64 * MIB, "image": 128 * MIB, "dose": 1024 * MIB, "log": 128 * MIB, "record": 64 * MIB}
OTHER_FILE_BYTES = 256 * MIB
TEXT_DOSE_BYTES = 20 * MIB
IMAGE_SIDE = 4096
SIGNAL = 1e15
DOSE_SIDE = 8192
DOSE_VOXELS = 256_000_000
VOLUME_VOXELS = 64_000_000
CT_SIDE = 2048
CT_VOXELS = 400_000_000
STRUCTURES = 1000
CONTOUR_POINTS = 20_000_000
# No part of a patient lies farther from the origin of the coordinates.
PATIENT_MM = 5000
BEAMS = 1000
BEAM_MU = 1_000_000
CONTROL_POINTS = 20_000
LEAF_PAIRS = 500
LOG_SAMPLES = 100_000
LEAF_POSITIONS = 20_000_000


def file_bytes(kind: str) -> int:
    return FILE_BYTES.get(kind, OTHER_FILE_BYTES)
