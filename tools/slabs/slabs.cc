// Dose from a photon pencil beam in slabs of water, lung and bone, to test the dose engine against.
//
//   slabs water|lung|bone|chest MEGAVOLTS PHOTONS
//
// Each CSV row is one layer: its depth, its electron density relative to water, and the dose to its own
// material in each ring, times the ring's area, for each unit of incident energy (cm²/kg). By reciprocity,
// a sum over the rings gives the dose anywhere in a parallel field of any shape.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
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
#include "G4StepLimiterPhysics.hh"
#include "G4SystemOfUnits.hh"
#include "G4UserLimits.hh"
#include "G4UserSteppingAction.hh"
#include "G4VModularPhysicsList.hh"
#include "G4VUserDetectorConstruction.hh"
#include "G4VUserPrimaryGeneratorAction.hh"
#include "Randomize.hh"

namespace {

const std::vector<double> kOuterRadiiMm = {0.5, 1, 2, 3, 4.5, 6, 8, 11, 15, 18, 22, 28, 36, 50, 60, 72, 100, 145};
const double kHalfWidth = 200 * mm, kLayer = 5 * mm, kLongestStep = 0.3 * mm;
const int kScoredLayers = 40;  // The phantoms are 50 mm deeper, for backscatter.

struct Slab {
  std::string material;
  double thickness;
};

const std::string kWater = "G4_WATER", kLung = "lung", kBone = "G4_BONE_CORTICAL_ICRP";
const std::map<std::string, std::vector<Slab>> kPhantoms = {
    {"water", {{kWater, 250}}},
    {"lung", {{kWater, 50}, {kLung, 80}, {kWater, 120}}},
    {"bone", {{kWater, 50}, {kBone, 30}, {kWater, 170}}},
    {"chest", {{kWater, 30}, {kBone, 10}, {kLung, 50}, {kWater, 20}, {kLung, 50}, {kWater, 90}}}};

G4Material* Material(const std::string& name) { return G4NistManager::Instance()->FindOrBuildMaterial(name); }

struct Geometry : G4VUserDetectorConstruction {
  const std::vector<Slab>& slabs;
  explicit Geometry(const std::vector<Slab>& s) : slabs(s) {}

  G4VPhysicalVolume* Construct() override {
    G4NistManager::Instance()->BuildMaterialWithNewDensity(kLung, "G4_LUNG_ICRP", 0.25 * g / cm3);
    auto* world = new G4LogicalVolume(new G4Box("world", kHalfWidth, kHalfWidth, 300 * mm),
                                      Material("G4_Galactic"), "world");
    auto place = [&](const std::string& name, double top, double thickness) {
      auto* volume = new G4LogicalVolume(new G4Box(name, kHalfWidth, kHalfWidth, thickness / 2), Material(name), name);
      // Electrons take shorter steps near a boundary, which alone moves 3 % of the dose across it unless
      // they are short everywhere.
      volume->SetUserLimits(new G4UserLimits(kLongestStep / (Material(name)->GetDensity() / (g / cm3))));
      new G4PVPlacement(nullptr, {0, 0, top + thickness / 2}, volume, name, world, false, 0);
    };
    double top = 0;
    for (const Slab& slab : slabs) {
      place(slab.material, top, slab.thickness);
      top += slab.thickness;
    }
    // Geant4 has attenuation only for materials that are placed. These lie far behind the source.
    place("G4_W", -299 * mm, 0.001 * mm);
    place("G4_Fe", -298 * mm, 0.001 * mm);
    return new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
  }
};

struct Physics : G4VModularPhysicsList {
  Physics() {
    SetVerboseLevel(0);
    RegisterPhysics(new G4EmStandardPhysics(0));
    RegisterPhysics(new G4StepLimiterPhysics);
    SetDefaultCutValue(1 * mm);
    G4EmParameters::Instance()->SetVerbose(0);
    // Such an electron has 0.3 mm of water left to go, and following it would take most of the time.
    G4EmParameters::Instance()->SetLowestElectronEnergy(150 * keV);
  }
};

// Energies are drawn from the energy fluence and each photon counts as one unit of energy, which gives
// the least noise. The spectrum is Kramers', through a tungsten target and an iron flattening filter.
struct Pencil : G4VUserPrimaryGeneratorAction {
  G4ParticleGun gun{G4Gamma::Definition()};
  std::vector<double> energies = {1 * MeV}, cumulative = {1};

  Pencil() {
    gun.SetParticlePosition({0, 0, -1 * mm});
    gun.SetParticleMomentumDirection({0, 0, 1});
  }
  void SetSpectrum(double peak, double iron) {
    G4EmCalculator calculator;
    energies.clear(), cumulative.clear();
    double sum = 0;
    for (double energy = 0.11 * MeV; energy < peak; energy += 0.02 * MeV) {
      const double paths = 0.9 * mm / calculator.ComputeGammaAttenuationLength(energy, Material("G4_W")) +
                           iron / calculator.ComputeGammaAttenuationLength(energy, Material("G4_Fe"));
      energies.push_back(energy);
      cumulative.push_back(sum += (peak - energy) * std::exp(-paths));
    }
  }
  void GeneratePrimaries(G4Event* event) override {
    const auto drawn = std::lower_bound(cumulative.begin(), cumulative.end(), G4UniformRand() * cumulative.back());
    gun.SetParticleEnergy(energies[drawn - cumulative.begin()]);
    gun.GeneratePrimaryVertex(event);
  }
};

struct Score : G4UserSteppingAction {
  const Pencil& pencil;
  std::vector<std::vector<double>> rings;
  explicit Score(const Pencil& p) : pencil(p) { Clear(); }
  void Clear() { rings.assign(kScoredLayers, std::vector<double>(kOuterRadiiMm.size())); }

  void UserSteppingAction(const G4Step* step) override {
    const double energy = step->GetTotalEnergyDeposit();
    if (energy <= 0) return;
    // A charged particle loses energy all along its step; a photon, only where the step ends.
    const bool charged = step->GetTrack()->GetDefinition()->GetPDGCharge() != 0;
    const G4ThreeVector at =
        step->GetPreStepPoint()->GetPosition() + (charged ? G4UniformRand() : 1.0) * step->GetDeltaPosition();
    const auto ring = std::upper_bound(kOuterRadiiMm.begin(), kOuterRadiiMm.end(), at.perp() / mm);
    if (at.z() < 0 || at.z() >= kScoredLayers * kLayer || ring == kOuterRadiiMm.end()) return;
    rings[int(at.z() / kLayer)][ring - kOuterRadiiMm.begin()] += energy / pencil.gun.GetParticleEnergy();
  }
};

const G4Material* MaterialAt(const std::vector<Slab>& slabs, double depth) {
  auto slab = slabs.begin();
  while ((depth -= slab->thickness) > 0) ++slab;
  return Material(slab->material);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4 || !kPhantoms.count(argv[1])) {
    std::fprintf(stderr, "usage: slabs water|lung|bone|chest MEGAVOLTS PHOTONS\n");
    return 2;
  }
  const std::vector<Slab>& slabs = kPhantoms.at(argv[1]);
  const int megavolts = std::stoi(argv[2]), photons = std::stoi(argv[3]);

  G4Random::setTheSeed(1);
  G4RunManager run;
  run.SetUserInitialization(new Geometry(slabs));
  run.SetUserInitialization(new Physics);
  auto* pencil = new Pencil;
  auto* score = new Score(*pencil);
  run.SetUserAction(pencil);
  run.SetUserAction(score);
  run.Initialize();
  run.BeamOn(1);  // builds the physics tables
  pencil->SetSpectrum(megavolts * MeV, megavolts * 4 * mm);
  score->Clear();
  run.BeamOn(photons);

  std::printf("csv:depth_mm,electron_density");
  for (double radius : kOuterRadiiMm) std::printf(",%g", radius);
  for (int layer = 0; layer < kScoredLayers; ++layer) {
    const double depth = (layer + 0.5) * kLayer;
    const G4Material* material = MaterialAt(slabs, depth);
    const double kg_per_cm2 = material->GetDensity() * kLayer / (kg / cm2);
    std::printf("\ncsv:%g,%.3f", depth, material->GetElectronDensity() / Material(kWater)->GetElectronDensity());
    for (double ring : score->rings[layer]) std::printf(",%.3f", ring / (photons * kg_per_cm2));
  }
  std::printf("\n");
}
