// What an imaging panel sees behind a body, to test the virtual linac and the prediction against.
//
//   transit materials                  cross-sections of water and bone, per mm
//   transit response panel|buildup     the phosphor's dose for each unit of energy fluence, by energy and angle
//   transit BODY GANTRY_DEG PHOTONS RESPONSE.csv OUT SHARE...
//
// BODY is water-THICKNESS or thorax, with +couch if it lies on one. The world has the axes of a patient who lies
// head first and supine, and the isocentre is its origin. A point source fills the 200 mm square evenly, with the
// energies kLinesMeV in the given shares. Each photon that leaves is weighted with the panel's response, and is
// tallied by the energy and the square ring in which its history began. reduce.py adds these up to any field
// and spectrum. OUT takes arrays of doubles, in the order of Tallies::Write.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "G4Box.hh"
#include "G4EllipticalTube.hh"
#include "G4EmCalculator.hh"
#include "G4EmParameters.hh"
#include "G4EmStandardPhysics.hh"
#include "G4Event.hh"
#include "G4Gamma.hh"
#include "G4LogicalVolume.hh"
#include "G4Navigator.hh"
#include "G4NistManager.hh"
#include "G4PVPlacement.hh"
#include "G4RunManager.hh"
#include "G4Step.hh"
#include "G4SystemOfUnits.hh"
#include "G4UserStackingAction.hh"
#include "G4UserSteppingAction.hh"
#include "G4VModularPhysicsList.hh"
#include "G4VUserDetectorConstruction.hh"
#include "G4VUserPrimaryGeneratorAction.hh"
#include "Randomize.hh"

namespace {

const std::vector<double> kLinesMeV = {0.1, 0.2, 0.35, 0.6, 1, 1.6, 2.5, 4, 6, 10};
const std::vector<double> kTableMeV = {0.03, 0.04, 0.05, 0.051, 0.06, 0.08, 0.1, 0.14, 0.2, 0.27,
                                       0.35, 0.45, 0.6,  1,     1.6,  2.5,  4,   6,    10,  16};
const std::vector<double> kPanelsMm = {1400, 1500, 1600};
const double kSad = 1000 * mm, kHalfField = 100 * mm, kWorld = 450 * mm, kOblique = 35 * deg;
// Rings of the field and bins of the panel, both scaled to the isocentre.
const int kRings = 8, kBins = 48, kRaysInBin = 3, kPhotonsInEvent = 50;
const double kBin = 5 * mm, kPhosphor = 0.133 / 7.44 * cm;

G4Material* Nist(const std::string& name) { return G4NistManager::Instance()->FindOrBuildMaterial(name); }

double RelativeElectrons(const G4Material* m) { return m->GetElectronDensity() / Nist("G4_WATER")->GetElectronDensity(); }

G4Material* Thinned(const std::string& name, const std::string& base, double electrons) {
  const double density = Nist(base)->GetDensity() * electrons / RelativeElectrons(Nist(base));
  return G4NistManager::Instance()->BuildMaterialWithNewDensity(name, base, density);
}

G4Material* Bone(double electrons) {
  G4Material *cortical = Nist("G4_BONE_CORTICAL_ICRP"), *water = Nist("G4_WATER");
  const double volume = (electrons - 1) / (RelativeElectrons(cortical) - 1);
  const double density = volume * cortical->GetDensity() + (1 - volume) * water->GetDensity();
  auto* bone = new G4Material("bone", density, 2);
  bone->AddMaterial(cortical, volume * cortical->GetDensity() / density);
  bone->AddMaterial(water, (1 - volume) * water->GetDensity() / density);
  return bone;
}

G4LogicalVolume* Place(G4VSolid* solid, G4Material* material, G4LogicalVolume* in, double x, double y) {
  auto* volume = new G4LogicalVolume(solid, material, solid->GetName());
  new G4PVPlacement(nullptr, {x, y, 0}, volume, solid->GetName(), in, false, 0);
  return volume;
}

struct Geometry : G4VUserDetectorConstruction {
  const std::string name;
  G4VPhysicalVolume* top = nullptr;
  explicit Geometry(const std::string& n) : name(n) {}

  G4VPhysicalVolume* Construct() override {
    auto* world = new G4LogicalVolume(new G4Box("world", kWorld, kWorld, kWorld), Nist("G4_Galactic"), "world");
    double back = 0;
    auto layer = [&](const std::string& material, double thickness) {
      Place(new G4Box(material, 400, thickness / 2, 400), Nist(material), world, 0, back + thickness / 2);
      back += thickness;
    };
    if (name == "materials") {
      for (const char* material : {"G4_WATER", "G4_BONE_CORTICAL_ICRP"}) layer(material, 1);
    } else if (name == "panel" || name == "buildup") {
      if (name == "buildup") layer("G4_WATER", 42);
      layer("G4_Cu", 1), layer("G4_GADOLINIUM_OXYSULFIDE", kPhosphor), layer("G4_Pyrex_Glass", 1), layer("G4_WATER", 10);
    } else if (name.rfind("water-", 0) == 0) {
      back = std::stod(name.substr(6)) / 2;
      Place(new G4Box("slabs", 150, back, 150), Nist("G4_WATER"), world, 0, 0);
    } else {
      // As in simulate/thorax.py.
      auto rod = [](double x, double y) { return new G4EllipticalTube("rod", x, y, 132.5); };
      auto* body = Place(rod(165, back = 105), Nist("G4_WATER"), world, 0, 0);
      G4Material* lung = Thinned("lung", "G4_LUNG_ICRP", 0.26);
      for (double x : {-97, 97}) Place(rod(42, 60), lung, body, x, 0);
      Place(rod(6, 6), Nist("G4_WATER"), Place(rod(17, 19), Bone(1.4), body, 0, 52), 0, -4);
    }
    if (name.find("+couch") != std::string::npos) {
      // As in simulate/bodies.py.
      auto* shell = Place(new G4Box("shell", 250, 25, 250), Thinned("shell", "G4_C", 0.7), world, 0, back + 25);
      Place(new G4Box("foam", 246, 21, 250), Thinned("foam", "G4_POLYSTYRENE", 0.05), shell, 0, 0);
    }
    return top = new G4PVPlacement(nullptr, {}, world, "world", nullptr, false, 0);
  }
};

struct Physics : G4VModularPhysicsList {
  explicit Physics(bool in_panel) {
    SetVerboseLevel(0);
    RegisterPhysics(new G4EmStandardPhysics(0));
    // In a body, electrons matter only for the photons that they make.
    SetDefaultCutValue(in_panel ? 0.1 * mm : 10 * mm);
    auto* options = G4EmParameters::Instance();
    options->SetVerbose(0);
    options->SetFluo(in_panel), options->SetDeexcitationIgnoreCut(in_panel);
    if (!in_panel) options->SetLowestElectronEnergy(200 * keV);
  }
};

// The gantry's frame. At 0° the beam travels along +y.
struct View {
  G4ThreeVector across, along{0, 0, 1}, forward;
  explicit View(double gantry) : across(std::cos(gantry), std::sin(gantry), 0), forward(-std::sin(gantry), std::cos(gantry), 0) {}
  G4ThreeVector Toward(double x, double y) const { return (x * across + y * along + kSad * forward).unit(); }
  G4ThreeVector Start(const G4ThreeVector& direction) const { return 600 * mm * direction - kSad * forward; }
};

void AddPhoton(G4Event* event, const G4ThreeVector& at, const G4ThreeVector& direction, double energy) {
  auto* photon = new G4PrimaryParticle(G4Gamma::Definition());
  photon->SetKineticEnergy(energy), photon->SetMomentumDirection(direction);
  auto* vertex = new G4PrimaryVertex(at, 0);
  vertex->SetPrimary(photon), event->AddPrimaryVertex(vertex);
}

struct Pencil : G4VUserPrimaryGeneratorAction {
  double energy = 1, angle = 0;
  void GeneratePrimaries(G4Event* event) override {
    for (int i = 0; i < kPhotonsInEvent; ++i) AddPhoton(event, {0, -1 * mm, 0}, View(angle).forward, energy);
  }
};

struct Field : G4VUserPrimaryGeneratorAction {
  const View& view;
  std::mt19937_64 random{1};
  std::discrete_distribution<int> line;
  Field(const View& v, const std::vector<double>& shares) : view(v), line(shares.begin(), shares.end()) {}
  void GeneratePrimaries(G4Event* event) override {
    for (int i = 0; i < kPhotonsInEvent; ++i) {
      const double x = kHalfField * (2 * G4UniformRand() - 1), y = kHalfField * (2 * G4UniformRand() - 1);
      AddPhoton(event, view.Start(view.Toward(x, y)), view.Toward(x, y), kLinesMeV[line(random)]);
    }
  }
};

struct Phosphor : G4UserSteppingAction {
  double absorbed = 0;
  void UserSteppingAction(const G4Step* step) override {
    static const G4Material* phosphor = Nist("G4_GADOLINIUM_OXYSULFIDE");
    if (step->GetPreStepPoint()->GetMaterial() == phosphor) absorbed += step->GetTotalEnergyDeposit();
  }
};

// Russian roulette: few of the charged particles are followed, each with the weight of those that are not.
struct Roulette : G4UserStackingAction {
  G4ClassificationOfNewTrack ClassifyNewTrack(const G4Track* track) override {
    const double charge = track->GetDefinition()->GetPDGCharge(), energy = track->GetKineticEnergy();
    if (charge == 0) return energy < kTableMeV[0] ? fKill : fUrgent;
    if (charge < 0 && energy < 300 * keV) return fKill;
    if (track->GetWeight() > 1) return fUrgent;
    const double weight = charge > 0 ? 3 : energy > 2 * MeV ? 6 : 20;
    const_cast<G4Track*>(track)->SetWeight(weight);
    return G4UniformRand() * weight < 1 ? fUrgent : fKill;
  }
};

// The signal of one photon that crosses the panel's plane.
struct Response {
  std::vector<double> straight, oblique;
  explicit Response(const std::string& path) {
    std::ifstream table(path);
    double energy, a, b;
    for (std::string row; std::getline(table, row);)
      if (std::sscanf(row.c_str(), "panel,%lf,%*d,%lf,%lf", &energy, &a, &b) == 3)
        straight.push_back(a), oblique.push_back(std::max(b, 1e-6));
  }
  double operator()(double energy, double cosine) const {
    if (energy < kTableMeV[0]) return 0;
    const size_t above = std::upper_bound(kTableMeV.begin(), kTableMeV.end() - 1, energy) - kTableMeV.begin();
    const double part = std::log(energy / kTableMeV[above - 1]) / std::log(kTableMeV[above] / kTableMeV[above - 1]);
    auto at = [&](const std::vector<double>& v) { return v[above - 1] * std::pow(v[above] / v[above - 1], part); };
    const double tilt = std::min((1 - cosine) / (1 - std::cos(kOblique)), 2.0);
    return energy * at(straight) * std::pow(at(oblique) / at(straight), tilt) / cosine;
  }
};

struct Tallies : G4UserSteppingAction {
  const View& view;
  const Response& response;
  const size_t lines = kLinesMeV.size(), cells = kBins * kBins, size = kPanelsMm.size() * kRings * lines * cells;
  // By line: photons that started, and those that met nothing. By line and bin: rays, without and with the body.
  std::vector<double> started, unscattered, open, passed;
  // By panel, ring, line and bin: all scatter, its squares, and what bremsstrahlung and annihilation add to it.
  std::vector<double> scatter, squares, secondary;
  size_t ring = 0, line = 0;
  G4ThreeVector first_direction;

  Tallies(const View& v, const Response& r)
      : view(v), response(r), started(lines), unscattered(lines), open(lines * cells), passed(lines * cells),
        scatter(size), squares(size), secondary(size) {}

  void UserSteppingAction(const G4Step* step) override {
    G4Track* track = step->GetTrack();
    if (track->GetDefinition() != G4Gamma::Definition()) return;
    const G4ThreeVector direction = track->GetMomentumDirection();
    const double energy = track->GetKineticEnergy(), cosine = direction * view.forward;
    // The stack is last in, first out, so a photon's descendants all come before the next photon.
    if (track->GetParentID() == 0 && track->GetCurrentStepNumber() == 1) {
      const double half = std::max(std::abs(direction * view.across), std::abs(direction * view.along)) * kSad / cosine;
      ring = std::min<size_t>(half / kHalfField * kRings, kRings - 1);
      line = std::lower_bound(kLinesMeV.begin(), kLinesMeV.end(), energy * 0.999) - kLinesMeV.begin();
      first_direction = direction, ++started[line];
    }
    if (track->GetNextVolume() || cosine <= 0) return;
    if (track->GetParentID() == 0 && direction == first_direction) return void(++unscattered[line]);
    const G4ThreeVector at = track->GetPosition() + kSad * view.forward;
    for (size_t panel = 0; panel < kPanelsMm.size(); ++panel) {
      const G4ThreeVector hit = (at + direction * (kPanelsMm[panel] - at * view.forward) / cosine) * kSad / kPanelsMm[panel];
      const double column = hit * view.across / kBin + kBins / 2, row = hit * view.along / kBin + kBins / 2;
      if (std::min(column, row) < 0 || std::max(column, row) >= kBins) continue;
      const size_t index = ((panel * kRings + ring) * lines + line) * cells + int(row) * kBins + int(column);
      const double signal = track->GetWeight() * response(energy, cosine);
      scatter[index] += signal, squares[index] += signal * signal;
      if (track->GetParentID()) secondary[index] += signal;
    }
  }

  // The primary beam has no noise: it is the chance to pass, along rays through Geant4's geometry.
  void Trace(G4VPhysicalVolume* world) {
    G4Navigator navigator;
    navigator.SetWorldVolume(world);
    G4EmCalculator calculator;
    std::map<const G4Material*, std::vector<double>> per_mm;
    const int rays = kBins * kRaysInBin;
    auto place = [&](int ray) { return ((ray + 0.5) / kRaysInBin - kBins / 2) * kBin; };
    for (int ray = 0; ray < rays * rays; ++ray) {
      const G4ThreeVector direction = view.Toward(place(ray % rays), place(ray / rays));
      G4ThreeVector at = view.Start(direction);
      std::vector<double> paths(lines);
      for (auto* in = navigator.LocateGlobalPointAndSetup(at, &direction, false); in;) {
        const G4Material* material = in->GetLogicalVolume()->GetMaterial();
        if (!per_mm.count(material))
          for (double energy : kLinesMeV) per_mm[material].push_back(1 / calculator.ComputeGammaAttenuationLength(energy, material));
        double safety;
        const double length = navigator.ComputeStep(at, direction, kInfinity, safety);
        for (size_t i = 0; i < lines; ++i) paths[i] += length * per_mm[material][i];
        navigator.SetGeometricallyLimitedStep();
        in = navigator.LocateGlobalPointAndSetup(at += length * direction, &direction);
      }
      for (size_t i = 0; i < lines; ++i) {
        const size_t index = i * cells + ray / rays / kRaysInBin * kBins + ray % rays / kRaysInBin;
        const double signal = response(kLinesMeV[i], direction * view.forward) / (kRaysInBin * kRaysInBin);
        open[index] += signal, passed[index] += signal * std::exp(-paths[i]);
      }
    }
  }

  void Write(const std::string& path) const {
    std::ofstream out(path, std::ios::binary);
    for (const auto* values : {&started, &unscattered, &open, &passed, &scatter, &squares, &secondary})
      out.write(reinterpret_cast<const char*>(values->data()), values->size() * sizeof(double));
  }
};

void PrintMaterials() {
  G4EmCalculator calculator;
  std::printf("csv:material,electron_density,energy_mev,photoelectric_per_mm,pair_per_mm\n");
  for (const auto& [name, nist] : {std::pair{"water", "G4_WATER"}, {"bone", "G4_BONE_CORTICAL_ICRP"}}) {
    for (double energy : {0.03, 0.05, 0.1, 0.2, 0.35, 0.6, 1., 1.25, 1.6, 2., 2.5, 3., 4., 5., 6., 8., 10., 13., 16.}) {
      std::printf("csv:%s,%.4f,%g", name, RelativeElectrons(Nist(nist)), energy);
      for (const char* process : {"phot", "conv"})
        std::printf(",%.4g", mm * calculator.ComputeCrossSectionPerVolume(energy, G4Gamma::Definition(), process, Nist(nist)));
      std::printf("\n");
    }
  }
}

void PrintResponse(G4RunManager& run, const std::string& slab) {
  auto* pencil = new Pencil;
  auto* phosphor = new Phosphor;
  run.SetUserAction(pencil), run.SetUserAction(phosphor), run.Initialize();
  if (slab == "panel") std::printf("csv:slab,energy_mev,photons,straight_cm2_per_g,at_35_deg_cm2_per_g\n");
  for (double energy : kTableMeV) {
    // The kernels' tables have the hard photons under build-up, which are slow to follow.
    if (slab == "buildup" && energy > 0.09) break;
    const int photons = energy < 0.15 ? 30000 : energy < 0.4 ? 200000 : energy < 7 ? 600000 : 100000;
    std::printf("csv:%s,%g,%d", slab.c_str(), energy, photons);
    for (double angle : {0.0, kOblique}) {
      pencil->energy = energy, pencil->angle = angle, phosphor->absorbed = 0;
      run.BeamOn(photons / kPhotonsInEvent);
      std::printf(",%.4g", phosphor->absorbed * std::cos(angle) / (photons * energy * 0.133));
    }
    std::printf("\n"), std::fflush(stdout);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string mode = argc > 1 ? argv[1] : "";
  const bool of_panel = mode == "response" && argc == 3;
  if (!of_panel && mode != "materials" && argc != 6 + int(kLinesMeV.size())) {
    std::fprintf(stderr, "usage: see the head of transit.cc\n");
    return 2;
  }
  G4Random::setTheSeed(1);
  G4RunManager run;
  auto* geometry = new Geometry(of_panel ? argv[2] : mode);
  run.SetUserInitialization(geometry);
  run.SetUserInitialization(new Physics(of_panel));
  if (of_panel) return PrintResponse(run, argv[2]), 0;
  if (mode == "materials") {
    run.SetUserAction(new Pencil), run.Initialize(), run.BeamOn(1);  // builds the physics tables
    return PrintMaterials(), 0;
  }
  const View view(std::stod(argv[2]) * deg);
  const Response response(argv[4]);
  std::vector<double> shares;
  for (int i = 6; i < argc; ++i) shares.push_back(std::stod(argv[i]));
  auto* tallies = new Tallies(view, response);
  run.SetUserAction(new Field(view, shares)), run.SetUserAction(tallies), run.SetUserAction(new Roulette);
  run.Initialize();
  run.BeamOn(std::stoi(argv[3]) / kPhotonsInEvent);
  tallies->Trace(geometry->top);
  tallies->Write(argv[5]);
}
