import pytest

from phidro.campaign import Study
from phidro.space import Categorical, Integer, LinearConstraint, Ordinal, Real
from phidro.study import Optimizer, Outcome

SMALL = "parameters:\n  x: {low: 0, high: 1}\ncontexts:\n  c: {levels: [a, b]}\noutcome: y\nradius: 0.5\n"
# Users keep files like this one, so it must load unchanged in every later version.
FORMAT_1 = """
format: 1
parameters:
  gas: {type: categorical, levels: [no, NA, None, 007, 1.10, -20, ~, CO, Co]}
  dose: {type: real, low: 1e-3, high: 10, log: true}
  speed: {type: integer, low: 100, high: 500}
contexts:
  site: {levels: [north, south]}
  heat: {low: -20, high: 40}
outcome: cost
maximize: false
divergence: kl
radius: 0.25
reference:
  - {context: {site: north, heat: -5.5}, weight: 3}
  - {context: {site: South, heat: 20}}
choose_context: true
constraints:
  - {coefficients: {dose: 50, speed: 1}, at_least: 150, at_most: 400}
n_initial: 3
seed: 7
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "study.yaml").write_bytes(text.encode())
        return Study.load(tmp_path / "study.yaml")

    return load


@pytest.mark.parametrize("text", [FORMAT_1, "\ufeff" + FORMAT_1.replace("\n", "\r\n").replace(" ", "\xa0")], ids="ab")
def test_every_key_means_its_argument_and_levels_stay_text(load, text):
    expected = Optimizer(
        {
            "gas": Categorical(["no", "NA", "None", "007", "1.10", "-20", "~", "CO", "Co"]),
            "dose": Real(1e-3, 10, log=True),
            "speed": Integer(100, 500),
        },
        {"site": Categorical(["north", "south"]), "heat": Real(-20, 40)},
        "cost",
        maximize=False,
        divergence="kl",
        radius=0.25,
        reference=[({"site": "north", "heat": -5.5}, 3), {"site": "south", "heat": 20}],
        choose_context=True,
        constraints=[LinearConstraint({"dose": 50, "speed": 1}, at_least=150, at_most=400)],
        n_initial=3,
        seed=7,
    )
    loaded = load(text).optimizer()
    assert (loaded.parameters, loaded.ask(5)) == (expected.parameters, expected.ask(5))
    rows = [row | {"cost": row["speed"] + row["heat"]} for row in expected.ask(5)]
    for optimizer in (expected, loaded):
        optimizer.tell(rows)
    assert loaded.assess(rows[0]) == expected.assess(rows[0])


LAB = """
parameters:
  ligand: {levels: [a, b, c], descriptors: ligands.csv}
  T: {type: ordinal, levels: [60, 80, 100.5]}
  time: {low: 1, high: 9, step: 0.5}
  cycles: {type: integer, low: 1, high: 1000, log: true}
  grind: {type: ordinal, levels: [coarse, fine]}
contexts:
  lot: {levels: [u, v], descriptors: {u: [1, 2], v: [3, 5]}, blank: u}
outcome:
  yield: {goal: maximise, low: 0, high: 100, noise: 2}
  pH: {target: 7, at_most: 9}
  cost:
forbidden:
  - {ligand: [a, b], T: 100.5}
input_noise: {time: 0.25}
radius: 0.5
"""


def test_a_laboratorys_keys_mean_their_arguments(load, tmp_path):
    (tmp_path / "ligands.csv").write_text("Cone angles\nLigand;smiles;angle;B\nc;P;3,5;1\na;PC;1;0\nz;N;;\nb;PP;2;4\n")
    parameters = {
        "ligand": Categorical(["a", "b", "c"], [[1, 0], [2, 4], [3.5, 1]]),
        "T": Ordinal([60, 80, 100.5]),
        "time": Real(1, 9, step=0.5),
        "cycles": Integer(1, 1000, log=True),
        "grind": Ordinal(["coarse", "fine"]),
    }
    contexts, forbidden = {"lot": Categorical(["u", "v"], [[1, 2], [3, 5]])}, [{"ligand": ["a", "b"], "T": 100.5}]
    outcomes = {
        "yield": Outcome("maximize", low=0, high=100, noise=2),
        "pH": Outcome(target=7, at_most=9),
        "cost": Outcome(),
    }
    expected = Optimizer(parameters, contexts, outcomes, radius=0.5, forbidden=forbidden, input_noise={"time": 0.25})
    loaded = load(LAB).optimizer()
    assert (loaded.parameters, loaded.contexts, loaded.outcomes) == (parameters, contexts, outcomes)
    assert loaded.ask(20) == expected.ask(20)
    assert loaded.state().noise.deviations == {"time": 0.25}


@pytest.mark.parametrize("candidates", ["plate.csv", "[{x: 0.25}, {x: 0.75}]"])
def test_candidates_are_a_file_beside_the_study_or_a_list(load, tmp_path, candidates):
    (tmp_path / "plate.csv").write_text("well,x\nA1,0.25\nA2,0.75\n")
    assert {row["x"] for row in load(f"{SMALL}candidates: {candidates}").optimizer().ask(4)} == {0.25, 0.75}


@pytest.mark.parametrize(
    ("reference", "weights"), [("observed", [0.75, 0.25]), ("window:1", [1, 0]), ("uniform", [0.5] * 2)]
)
def test_a_named_reference_weighs_the_contexts(load, reference, weights):
    optimizer = load(f"{SMALL}reference: {reference}").optimizer()
    optimizer.tell([{"x": 0.5, "c": level, "y": 1} for level in "aaba"])
    assert optimizer.assess({"x": 0.5}).reference_weights == weights


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[a, b]", "[a, '=1+1']", "contexts.c.levels.1: '=1+1' could run as a formula"),
        ("[a, b]", "[a, ' @x']", "could run as a formula"),
        ("[a, b]", "[a, -1+cmd]", "could run as a formula"),
        ("[a, b]", '[a, "b\\e[2J"]', "a control code"),
        ("  x:", "  +x:", "parameters.+x: '+x' could run as a formula"),
        ("outcome: y", "outcome: =y", "outcome: '=y' could run as a formula"),
        ("[a, b]", "[a, 'a ']", "distinct levels"),
        ("contexts:", "  'x ': {levels: [a]}\ncontexts:", "differ only in spaces"),
        ("outcome: y", "outcome: c", "all named apart"),
        ("high: 1", "hihg: 1", "parameters.x: unknown key 'hihg'; did you mean 'high'?"),
        ("outcome: y", "target: y", "unknown key 'target'; use one of format, parameters"),
        ("outcome: y", "outcome: {y: {at_least: 2, at_most: 1}}", "outcome.y: An outcome needs at_least < at_most"),
        ("[a, b]", "[a, b], blank: none", "blank: 'none' is not a level"),
        ("0.5", "1\nforbidden: [{z: 1}]", "forbidden.0: 'z' is not one of"),
        ("0.5", "1\nforbidden: [{c: [a, =b]}]", "forbidden.0.c.1: '=b' could run as a formula"),
        ("high: 1", "high: 1, levels: [a]", "parameters.x: give either levels, or low and high"),
        ("high: 1", "high: 1.5, type: Integer", "parameters.x: 1.5 is not a whole number"),
        ("0.5", "1\noutcomes_count: final", "outcomes_count: Input should be a valid boolean"),
        ("radius: 0.5", "", "radius: Field required"),
        ("radius: 0.5", "radius: 0,5", "Unknown radius '0,5'"),
        ("radius: 0.5", "radius: !!python/object/apply:float [1]", "radius: Input should be a valid string"),
        ("radius: 0.5", "format: 2\nnew_key: 1", "reads format 1; upgrade"),
        ("0.5", "1\nreference: known", "reference: 'known' is not observed, kde"),
        ("0.5", "1\nreference: [{context: {c: z}}]", "reference.0: 'z' is not a level"),
        ("0.5", "1\nreference: [{context: {c: a}, wieght: 1}]", "reference.0: unknown key 'wieght'"),
        ("0.5", "1\nconstraints: [{coefficients: {x: 1}, at_least: 2}]", "No values"),
        ("0.5", f"1\nforbidden: [&e {{c: [{'a,' * 600}b]}}{', *e' * 900}]", "with its aliases written out"),
        ("0.5", "1\nz0: &z0 [a]" + "".join(f"\nz{i + 1}: &z{i + 1} [*z{i}, *z{i}]" for i in range(40)), "aliases"),
        ("0.5", "[" * 50_000, "is not YAML text"),
        ("[a, b]", str(list(range(201))), "at most 200 items"),
        ("{levels: [a, b]}", f"&c {{levels: {list(range(200))}}}\n  d: *c\n  e: *c", "at most 500 ranges and levels"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_study_is_refused_in_one_line_as_it_loads(load, old, new, message):
    with pytest.raises(ValueError, match=r"^[^\n]*study\.yaml[^\n]*$") as error:
        load(SMALL.replace(old, new))
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("lines", "count"),
    [
        ("", True),
        ("outcomes_count: false", False),
        ("choose_context: true", False),
        ("choose_context: true\noutcomes_count: true", True),
    ],
)
def test_outcomes_count_as_the_study_says_or_else_when_the_world_sets_the_contexts(load, lines, count):
    assert load(f"{SMALL}reference: uniform\n{lines}").optimizer().state().outcomes_count is count


def test_a_key_without_a_value_may_close_a_mapping(load):
    assert list(load(SMALL.replace("outcome: y", "outcome: {y: {goal: maximize}, cost:}")).outcome) == ["y", "cost"]


@pytest.mark.parametrize(
    ("cells", "refused"),
    [
        (["145°", "170°"], True),
        (["5g", "300 mg"], True),
        (["$12", "$7.50"], True),
        (["3.1 ± 0.2", "4.0 ± 0.1"], True),
        (["#DIV/0!", "#DIV/0!"], True),
        (["603-35-0", "2622-14-2"], False),
        (["1a", "1b"], False),
        (["2-MeTHF", "1.4-dioxane"], False),
        (["3/4/2024", "2024-05-06"], False),
    ],
)
def test_a_descriptor_column_with_units_is_named_and_one_of_labels_is_left_out(load, tmp_path, cells, refused):
    (tmp_path / "c.csv").write_text("c,other,mass\na,{},1\nb,{},2\n".format(*cells), encoding="utf-8")
    text = SMALL.replace("[a, b]", "[a, b], descriptors: c.csv")
    if refused:
        with pytest.raises(ValueError, match=r"column 'other': .* is not a (plain )?number"):
            load(text)
    else:
        assert load(text).columns.contexts["c"].descriptors == ((1,), (2,))
