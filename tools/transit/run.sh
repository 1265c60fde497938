#!/usr/bin/env bash
# Rebuilds the Monte Carlo tables of transit images, in about 11 minutes. Needs g++, Geant4 11 and epidverify:
#   micromamba create -n geant4 -c conda-forge geant4 && micromamba run -n geant4 tools/transit/run.sh
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
tables=$here/../../src/epidverify/simulate/tables
reference=$here/../../tests/simulate/geant4
prefix=$(geant4-config --prefix)
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT

g++ -O2 -std=c++17 "$here/transit.cc" -o "$build/transit" -I"$prefix/include/Geant4" -I"$prefix/include" \
    -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" $(geant4-config --libs-without-gui)

# Geant4 prints its banner on standard output too, so a table's lines carry a prefix.
table() { "$build/transit" "$@" | sed -n 's/^csv://p'; }
table materials >"$tables/materials.csv"
{ table response panel && table response buildup; } >"$tables/response.csv"

# About the energy fluence of the beams that reduce.py makes of them, which gives the least noise.
shares="0.002 0.008 0.03 0.06 0.11 0.18 0.26 0.24 0.09 0.02"
while read -r body gantry millions; do
    "$build/transit" "$body" "$gantry" "${millions}000000" "$tables/response.csv" "$build/${body}_$gantry.bin" \
        $shares >/dev/null
done <<CASES
water-200 0 16
water-300 0 22
water-100 0 10
thorax 0 14
water-150 0 12
water-250 0 18
thorax 90 16
thorax+couch 45 12
water-200+couch 0 12
CASES
python "$here/reduce.py" "$build" "$reference"
