"""Small made-up beam data files, for the readers' tests and as the fuzzer's seeds."""

PROFILE = [(-70, 3), (-55, 10), (-45, 95), (-20, 101), (0, 100), (25, 102), (45, 96), (55, 11), (70, 4)]
DEPTH_DOSE = [(0, 50), (8, 95), (15, 100), (30, 95), (50, 86), (100, 67), (200, 38), (300, 22)]

TABLE = """quality,field_x_mm,field_y_mm,depth_mm,ssd_mm,output_factor,dose_gy,mu
6x,30,30,100,900,0.835,,
6x,100,100,100,900,1,0.8125,100
6x,50,200,100,900,0.962,,
6x,300,300,100,900,1.146,,
10fff,100,100,50,950,1,,
10fff,200,200,50,950,1.0305,,
"""


def mcc(points=PROFILE, **changes):
    header = {"MODALITY": "X", "ENERGY": "6.00", "FILTER": "FF", "SSD": "900.00", "ISOCENTER": "1000.00"}
    header |= {"FIELD_INPLANE": "120.00", "FIELD_CROSSPLANE": "100.00", "COLL_ANGLE": "0.00"}
    header |= {"DETECTOR_RADIUS": "2.75", "SCAN_CURVETYPE": "CROSSPLANE_PROFILE", "SCAN_DEPTH": "100.00"}
    keys = "".join(f"\t\t{key}={value}\n" for key, value in (header | changes).items() if value is not None)
    rows = "".join(f"\t\t\t{mm:.2f}\t\t{value:.4E}\t\t3.7E+00\n" for mm, value in points)
    scan = f"\tBEGIN_SCAN  1\n{keys}\t\tBEGIN_DATA\n{rows}\t\tEND_DATA\n\tEND_SCAN  1\n"
    return f"BEGIN_SCAN_DATA\n\tFORMAT=CC-Export V1.9\n{scan}END_SCAN_DATA\n"


def w2cad(points=None, comment="Detector: CC 13", **changes):
    points = points or [(mm, 0, 50, value) for mm, value in PROFILE]
    header = {"BMTY": "PHO", "FLSZ": "100*120", "TYPE": "OPP", "PNTS": len(points), "SSD": "1000"}
    keys = "".join(f"%{key} {value}\n" for key, value in (header | changes).items() if value is not None)
    rows = "".join("<" + " ".join(f"{number:+06.1f}" for number in point) + ">\n" for point in points)
    return f"$NUMS 001\n$STOM\n#\n# {comment}\n{keys}{rows}$ENOM\n$ENOF\n"


def eclipse_curve(points=PROFILE, title="Measured Profiles"):
    keys = f"%title: {title}\n%SSD: 1000\n%field size: 100.0\n%depth: 0.0 0.0 50.0\n"
    rows = "".join(f"<{mm:f} {value:f}>\n" for mm, value in points)
    return f"$NUMS 1\n$STOD\n{keys}%number of points: {len(points)}\n{rows}$ENOD\n"
