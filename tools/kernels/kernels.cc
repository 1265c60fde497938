// Radial energy-deposition kernels of a photon pencil beam, for the virtual linac.
//
//   kernels water|panel|buildup PHOTONS   one CSV row for each scored slab and energy
//   kernels attenuation                   narrow-beam attenuation of tungsten and iron, per mm
//
// A kernel row holds the energy deposited in each ring, for each unit of incident energy and of the slab's
// mass thickness (cm²/g), so its sum is the dose for each unit of energy fluence in a broad beam.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

#include "G4Box.hh"
#include "G4EmCalculator.hh"
#include "G4EmParameters.hh"
#include "G4EmStandardPhysics.hh"
#include "G4Gamma.hh"
#include "G4LogicalVolume.hh"
#include "G4NistManager.hh"
#include "G4PVPlacement.hh"
#include "G4ParticleGun.hh"
#include "G4RunManager.hh"
#include "G4Step.hh"
#include "G4SystemOfUnits.hh"
#include "G4UserEventAction.hh"
#include "G4UserSteppingAction.hh"
#include "G4VModularPhysicsList.hh"
#include "G4VUserDetectorConstruction.hh"
#include "G4VUserPrimaryGeneratorAction.hh"
#include "Randomize.hh"

namespace {

const std::vector<double> kEnergiesMeV = {0.1, 0.2, 0.35, 0.6, 1, 1.6, 2.5, 4, 6, 10, 16};
const std::vector<double> kOuterRadiiMm = {0.125, 0.25, 0.5, 0.75, 1,  1.5, 2,  3,   4,   6,   8,   11,
                                           15,    20,   27,  36,   48, 64,  85, 115, 150, 200, 280, 400};
const double kHalfWidth = 450 * mm;

struct Layer {
  std::string material;
  double thickness;
};

struct Slab {
  std::string name;
  double top, bottom, grams_per_cm2;
  std::vector<double> rings = std::vector<double>(kOuterRadiiMm.size());
  double this_photon = 0, sum = 0, sum_of_squares = 0;
};

struct Phantom {
  std::vector<Layer> layers;
  std::vector<Slab> slabs;
};

Phantom Water() {
  Phantom phantom{{{"G4_WATER", 350 * mm}}, {}};
  for (int depth : {15, 50, 100, 200}) {
    const double half = depth < 50 ? 2.5 * mm : 8 * mm;
    phantom.slabs.push_back({"water-" + std::to_string(depth), depth - half, depth + half, 2 * half / cm});
  }
  return phantom;
}

Phantom Panel(const std::string& name, double buildup) {
  const double phosphor = 0.133 / 7.44 * cm;  // 133 mg/cm² of Gd2O2S
  Phantom phantom;
  if (buildup > 0) phantom.layers.push_back({"G4_WATER", buildup});
  phantom.layers.insert(phantom.layers.end(), {{"G4_Cu", 1 * mm},
                                               {"G4_GADOLINIUM_OXYSULFIDE", phosphor},
                                               {"G4_Pyrex_Glass", 1 * mm},
                                               {"G4_WATER", 10 * mm}});
  phantom.slabs.push_back({name, buildup + 1 * mm, buildup + 1 * mm + phosphor, 0.133});
  return phantom;
}

struct Geometry : G4VUserDetectorConstruction {
  const Phantom& phantom;
  explicit Geometry(const Phantom& p) : phantom(p) {}

  G4VPhysicalVolume* Construct() override {
    auto* nist = G4NistManager::Instance();
    auto* world = new G4LogicalVolume(new G4Box("world", kHalfWidth, kHalfWidth, 400 * mm),
                                      nist->FindOrBuildMaterial("G4_Galactic"), "world");
    double top = 0;
    for (const Layer& layer : phantom.layers) {
      auto* box = new G4Box(layer.material, kHalfWidth, kHalfWidth, layer.thickness / 2);
      auto* volume = new G4LogicalVolume(box, nist->FindOrBuildMaterial(layer.material), layer.material);
      new G4PVPlacement(nullptr, {0, 0, top + layer.thickness / 2}, volume, layer.material, world, false, 0);
      top += layer.thickness;
    }
    return new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
  }
};

struct Physics : G4VModularPhysicsList {
  Physics(double cut, bool fluorescence) {
    SetVerboseLevel(0);
    RegisterPhysics(new G4EmStandardPhysics(0));
    SetDefaultCutValue(cut);
    G4EmParameters::Instance()->SetVerbose(0);
    if (fluorescence) {
      // Gadolinium's K lines lie under the cut, yet carry a fifth of the energy away at 0.1 MeV.
      G4EmParameters::Instance()->SetFluo(true);
      G4EmParameters::Instance()->SetDeexcitationIgnoreCut(true);
    }
  }
};

struct Pencil : G4VUserPrimaryGeneratorAction {
  G4ParticleGun gun{G4Gamma::Definition()};
  Pencil() {
    gun.SetParticlePosition({0, 0, -1 * mm});
    gun.SetParticleMomentumDirection({0, 0, 1});
  }
  void GeneratePrimaries(G4Event* event) override { gun.GeneratePrimaryVertex(event); }
};

struct ScoreStep : G4UserSteppingAction {
  Phantom& phantom;
  explicit ScoreStep(Phantom& p) : phantom(p) {}

  void UserSteppingAction(const G4Step* step) override {
    const double energy = step->GetTotalEnergyDeposit();
    if (energy <= 0) return;
    // A charged particle loses energy all along its step; a photon, only where the step ends.
    const bool charged = step->GetTrack()->GetDefinition()->GetPDGCharge() != 0;
    const G4ThreeVector at =
        step->GetPreStepPoint()->GetPosition() + (charged ? G4UniformRand() : 1.0) * step->GetDeltaPosition();
    for (Slab& slab : phantom.slabs) {
      if (at.z() <= slab.top || at.z() >= slab.bottom) continue;
      const auto ring = std::upper_bound(kOuterRadiiMm.begin(), kOuterRadiiMm.end(), at.perp() / mm);
      if (ring == kOuterRadiiMm.end()) continue;
      slab.rings[ring - kOuterRadiiMm.begin()] += energy;
      slab.this_photon += energy;
    }
  }
};

struct ScorePhoton : G4UserEventAction {
  Phantom& phantom;
  explicit ScorePhoton(Phantom& p) : phantom(p) {}

  void EndOfEventAction(const G4Event*) override {
    for (Slab& slab : phantom.slabs) {
      slab.sum += slab.this_photon;
      slab.sum_of_squares += slab.this_photon * slab.this_photon;
      slab.this_photon = 0;
    }
  }
};

void PrintAttenuation() {
  G4EmCalculator calculator;
  std::printf("csv:energy_mev,tungsten_per_mm,iron_per_mm\n");
  for (double energy : kEnergiesMeV) {
    std::printf("csv:%g", energy);
    for (const char* name : {"G4_W", "G4_Fe"}) {
      const G4Material* material = G4NistManager::Instance()->FindOrBuildMaterial(name);
      std::printf(",%.4g", mm / calculator.ComputeGammaAttenuationLength(energy * MeV, material));
    }
    std::printf("\n");
  }
}

void PrintKernels(G4RunManager& run, Pencil& pencil, Phantom& phantom, int photons) {
  std::printf("csv:slab,energy_mev,photons,sum_error_percent");
  for (double radius : kOuterRadiiMm) std::printf(",%g", radius);
  std::printf("\n");
  const std::vector<Slab> empty = phantom.slabs;
  for (double energy : kEnergiesMeV) {
    // Above 6 MeV photons are slow to follow, and only beams over 6 MV have any.
    const int count = energy > 6 ? photons / 4 : photons;
    phantom.slabs = empty;
    pencil.gun.SetParticleEnergy(energy * MeV);
    run.BeamOn(count);
    for (const Slab& slab : phantom.slabs) {
      const double error = std::sqrt(slab.sum_of_squares - slab.sum * slab.sum / count) / slab.sum;
      std::printf("csv:%s,%g,%d,%.2f", slab.name.c_str(), energy, count, 100 * error);
      for (double ring : slab.rings) std::printf(",%.3e", ring / (count * energy * MeV * slab.grams_per_cm2));
      std::printf("\n");
    }
    std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  const bool scores = argc == 3 && (mode == "water" || mode == "panel" || mode == "buildup");
  if (!scores && mode != "attenuation") {
    std::fprintf(stderr, "usage: kernels water|panel|buildup PHOTONS, or kernels attenuation\n");
    return 2;
  }
  Phantom phantom = mode == "water" ? Water() : Panel(mode, mode == "buildup" ? 42 * mm : 0);
  if (!scores) phantom.layers = {{"G4_W", 1 * mm}, {"G4_Fe", 1 * mm}};

  G4Random::setTheSeed(1);
  G4RunManager run;
  run.SetUserInitialization(new Geometry(phantom));
  run.SetUserInitialization(new Physics(mode == "water" ? 0.5 * mm : 0.1 * mm, mode != "water"));
  auto* pencil = new Pencil;
  run.SetUserAction(pencil);
  run.SetUserAction(new ScoreStep(phantom));
  run.SetUserAction(new ScorePhoton(phantom));
  run.Initialize();
  if (scores) {
    PrintKernels(run, *pencil, phantom, std::stoi(argv[2]));
  } else {
    run.BeamOn(1);  // builds the physics tables
    PrintAttenuation();
  }
}
