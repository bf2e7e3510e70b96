import gzip
import io
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from radixlib.cli import main
from radixlib.replay import curve, plot, simulate
from tests.support.replay.samples import MOONCAKE, lines, read, row

COMMON_FIELDS = {"eviction", "capacity", "requests", "input_tokens", "hit_tokens", "hit_rate"}
PLAN = ["plan", "trace.jsonl", "--prefill-rate", "10k", "--decode-rate", "60", "--capacity", "1M"]


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.jsonl").write_text(lines(MOONCAKE))
    return "trace.jsonl"


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main(arguments)
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return json.loads(out) if "--json" in arguments else out

    return run


def test_curve_as_json_has_a_row_for_each_combination(run, trace):
    output = run("curve", trace, "--capacity", "1024,1M", "--eviction", "lru,optimal", "--json")
    assert [(row["eviction"], row["capacity"], row["hit_tokens"]) for row in output["results"]] == [
        ("lru", 1024, 1536),
        ("lru", 1_000_000, 2560),
        ("optimal", 1024, 1536),
        ("optimal", 1_000_000, 2560),
    ]
    assert set(output["results"][0]) == COMMON_FIELDS
    assert output["unlimited_hit_rate"] == 2560 / 4912


def test_curve_as_a_table_says_what_it_measures(run, trace):
    text = run("curve", trace, "--capacity", "1024,unlimited", "--eviction", "lru", "--target-hit-rate", "50%")
    rows = [line.split() for line in text.splitlines()]
    assert ["1,024", "31.27%"] in rows
    assert ["unlimited", "52.12%"] in rows
    assert ["50%", "lru", "2,048", "52.12%"] in rows
    assert "one pooled cache" in text
    assert "over all prompt tokens" in text


def test_simulate_as_json_has_a_row_for_each_combination(run, trace):
    output = run("simulate", trace, "--workers", "1,2", "--policy", "Round-Robin,cache_aware", "--json")
    assert [(row["workers"], row["policy"], row["hit_tokens"]) for row in output["results"]] == [
        (1, "round_robin", 2560),
        (1, "cache_aware", 2560),
        (2, "round_robin", 1536),
        (2, "cache_aware", 2560),
    ]
    assert set(output["results"][0]) > COMMON_FIELDS | {"ttft_mean", "ttft_p50", "ttft_p99"}


def test_simulate_prints_its_speeds_and_a_column_for_what_varies(run, trace):
    text = run("simulate", trace, "--prefill-rate", "2k", "--decode-rate", "25", "--decode-workers", "0,2")
    assert "prefill 2,000 tokens/s" in text
    assert "decode 25 tokens/s" in text
    assert [line.split()[1] for line in text.splitlines() if line.startswith("least_delay")] == ["8", "8+2"]


@pytest.mark.parametrize(
    ("arguments", "remark"),
    [
        ("--workers 1 --prefill-rate 100", "queues keep growing"),
        ("--workers 1 --decode-rate 1 --capacity 2048", "of requests waited for memory"),
        ("--capacity 1536", "Up to 2 requests were too long"),
    ],
)
def test_the_table_remarks_on_a_fleet_that_is_too_small(run, trace, arguments, remark):
    assert remark in run("simulate", trace, *arguments.split())
    assert remark not in run("simulate", trace)


def test_rejected_requests_are_shown_beside_the_times_that_leave_them_out(run, trace):
    text = run("simulate", trace, "--capacity", "1536,1M")
    assert [line.split()[-1] for line in text.splitlines() if line.startswith("least_delay")] == ["2", "0"]
    assert "rejected" not in run("simulate", trace)


def test_short_times_keep_their_digits(run, trace):
    Path(trace).write_text(lines([row(0, 12, [])]))
    text = run("simulate", trace, "--prefill-rate", "10k")
    assert "0.0012 s" in text
    assert "1 request;" in text


def test_times_too_short_to_measure_are_not_compared(run, trace):
    Path(trace).write_text(lines([row(0, 1, []), row(10**9, 1, [])]))
    assert "times as long" not in run("simulate", trace, "--prefill-rate", "1e12", "--warmup", "1")


@pytest.mark.parametrize(
    ("request_", "notes"),
    [
        ({"prompt": [1, 2], "usage": {"completion_tokens": 5}}, []),
        ({"prompt": "text", "usage": {"completion_tokens": 5}}, ["4 characters a token"]),
        ({"prompt": [1, 2], "max_tokens": 32_000}, ["mean answer 32,000 tokens"]),
    ],
)
def test_the_table_says_which_lengths_are_guesses(run, trace, request_, notes):
    Path(trace).write_text(lines([request_]))
    text = run("simulate", trace)
    assert [note for note in ("4 characters a token", "mean answer 32,000 tokens") if note in text] == notes


def test_a_repeated_option_adds_to_its_list(run, trace):
    output = run("curve", trace, "--capacity", "1k", "--capacity", "2k,1k", "--eviction", "fifo", "--json")
    assert [(row["eviction"], row["capacity"]) for row in output["results"]] == [("fifo", 1000), ("fifo", 2000)]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("radixlib")


@pytest.mark.parametrize(("stream", "source", "status"), [("stdin", "-", 2), ("stdout", None, 0), ("stderr", None, 0)])
def test_a_closed_stream_is_like_an_empty_one(monkeypatch, trace, stream, source, status):
    monkeypatch.setattr(sys, stream, None)
    assert main(["curve", source or trace]) == status
    getattr(sys, stream).close()


def test_no_decoding_is_still_valid_json(run, trace):
    assert run("simulate", trace, "--decode-rate", "inf", "--json")["hardware"]["decode_rate"] is None


@pytest.mark.parametrize("command", ["simulate", "curve"])
def test_without_a_trace_a_workload_is_generated_and_said_to_be(run, command):
    assert "generated rag workload" in run(command, "--workload", "rag", "--requests", "50")
    assert run(command, "--requests", "50", "--json")["trace"]["format"] == "generated"


@pytest.mark.parametrize(
    ("size", "tokens"),
    [("2k", 2000), ("1.5M", 1_500_000), ("3m", 3_000_000), ("1e6", 10**6), ("80GB", 610_351), ("80 GiB", 655_360)],
)
def test_sizes(run, trace, size, tokens):
    output = run("curve", trace, "--capacity", size, "--kv-bytes-per-token", "128KiB", "--json")
    assert output["results"][0]["capacity"] == tokens


@pytest.mark.parametrize(("warmup", "counted"), [("1", 3), ("50%", 2), ("0.75", 1), ("1.8s", 2)])
def test_warm_up(run, trace, warmup, counted):
    assert run("simulate", trace, "--warmup", warmup, "--json")["results"][0]["requests"] == counted


def test_a_policys_options_follow_its_name(run, trace):
    output = run("simulate", trace, "--policy", "cache_aware:cache_threshold=0.99", "--workers", "4", "--json")
    assert (output["results"][0]["policy"], output["results"][0]["hit_tokens"]) == (
        "cache_aware:cache_threshold=0.99",
        0,
    )


def test_a_flag_overrides_its_part_of_a_preset(run, trace):
    output = run("simulate", trace, "--hardware", "llama-70b-h100x4", "--prefill-chunk", "8192", "--json")
    assert (output["hardware"]["prefill_chunk"], output["hardware"]["gpus"]) == (8192, 4)
    assert output["results"][0]["capacity"] == output["hardware"]["capacity"] < 10**6


def test_a_preset_knows_the_bytes_of_its_tokens(run, trace):
    arguments = ("simulate", trace, "--hardware", "llama-8b-h100", "--host-capacity", "128GiB", "--json")
    assert run(*arguments)["results"][0]["host_capacity"] == 2**20


def test_sessions_a_closed_loop_and_a_target(run, trace):
    arguments = ("simulate", trace, "--sessions", "30", "--session-rate", "2", "--closed-loop", "--target", "ttft=60ms")
    (result,) = run(*arguments, "--json")["results"]
    assert result["requests"] >= 30
    assert 0 < result["within_target"] < 1
    assert f"{result['session_mean']:.1f} s" in run(*arguments)


def test_plan_prints_a_table_and_its_answer(run):
    arguments = ("plan", "--requests", "300", "--target", "ttft=2s,tpot=40ms", "--hardware", "llama-70b-h100x4")
    arguments += ("--policy", "round_robin,least_delay")
    blind, aware = run(*arguments, "--json")["results"]
    assert blind["workers"] >= aware["workers"] > 1
    assert min(blind["within_target"], aware["within_target"]) >= 0.9
    answer = f"You need {aware['workers']} workers ({4 * aware['workers']} GPUs) under least_delay"
    assert run(*arguments).splitlines()[-1].startswith(answer)


def test_simulate_names_the_preset_that_it_assumes(run, trace):
    assumed, named = run("simulate", trace), run("simulate", trace, "--hardware", "llama-70b-h100x4")
    assert assumed.replace("         llama-70b-h100x4 is assumed; --hardware names yours\n", "") == named != assumed
    assert "otherwise round figures: prefill 5,000" in run("simulate", trace, "--prefill-rate", "5k")


def test_a_configuration_can_give_a_plan_its_hardware(run, trace):
    Path("fleet.toml").write_text('workers = [{url = "a", metadata = {simulated_hardware = "llama-8b-h100"}}]')
    text = run("plan", trace, "--target", "ttft=9s", "--config", "fleet.toml")
    assert ("Speeds   llama-8b-h100" in text, "assumed" in text) == (True, False)


def test_a_plan_from_given_sizes_says_so(run, trace):
    assert "Of the sizes given, you need 4 workers" in run(*PLAN, "--target", "ttft=9s", "--workers", "4,8")


def test_a_plan_that_no_fleet_meets_says_why_and_fails(capsys, trace):
    assert main([*PLAN, "--target", "ttft=100ms"]) == 1
    assert "No fleet meets the target: 25% of the prompts take longer than 100 ms" in capsys.readouterr().out
    assert main([*PLAN, "--target", "ttft=100ms", "--json"]) == 1
    output = json.loads(capsys.readouterr().out)
    assert (output["results"], output["unmet"][0]["reason"][:3]) == ([], "25%")


def test_serve_gets_its_arguments_as_they_are(monkeypatch):
    monkeypatch.setitem(sys.modules, "radixlib.serve", SimpleNamespace(main=len))
    assert main(["serve", "--port", "1", "--help"]) == 3


def test_a_config_file(run, trace):
    Path("router.toml").write_text('policy = "kv_cost"\n[[workers]]\nurl = "http://a"\ncapacity = 50_000\n')
    (row,) = run("simulate", trace, "--config", "router.toml", "--json")["results"]
    assert (row["policy"], row["workers"], row["capacity"]) == ("kv_cost", 1, 50_000)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "required"),
        ("curve absent.jsonl", "absent.jsonl: No such file"),
        ("curve broken.jsonl", "broken.jsonl, line 5: the JSON is cut short"),
        ("curve trace.jsonl --capacity 80GB", "--kv-bytes-per-token is needed"),
        ("curve trace.jsonl --capacity 80G", "could be tokens or bytes"),
        ("curve trace.jsonl --capacity lots", "'lots' is not a size"),
        ("curve trace.jsonl --capacity 3,000,000", "without thousands separators"),
        ("curve trace.jsonl --capacity 0", "less than one of the trace's blocks"),
        ("curve trace.jsonl --capacity ,", "the list is empty"),
        ("curve trace.jsonl --eviction lru,fifi", "did you mean 'fifo'"),
        ("curve trace.jsonl --eviction slru:0.2", "name:option=value"),
        ("curve trace.jsonl --target-hit-rate 30", "write 0% to 100%"),
        ("curve trace.jsonl --target-hit-rate 90%", "an unlimited one hits 52.12%"),
        ("curve trace.jsonl --plot chart.gif", ".png or .svg"),
        ("curve trace.jsonl --plot nowhere/chart.png", "does not exist"),
        ("curve trace.jsonl --plot folder.png", "is not a regular file"),
        ("curve trace.jsonl --cap 1M", "unrecognized arguments: --cap"),
        ("curve trace.jsonl --workload rag", "cannot go with a trace"),
        ("curve trace.jsonl --requests 0", "at least 1"),
        ("curve --block-size 16", "none was given"),
        ("simulate trace.jsonl --policy round_robin,cache_awre", "did you mean 'cache_aware'"),
        ("simulate trace.jsonl --eviction optimal", "only `curve`"),
        ("simulate trace.jsonl --capacity unlimited", "cannot be unlimited"),
        ("simulate trace.jsonl --workers 0", "workers must be at least 1"),
        ("simulate trace.jsonl --workers 2.5", "not a whole number"),
        ("simulate trace.jsonl --prefill-rate 0", "prefill_rate must be"),
        ("simulate trace.jsonl --speedup nan", "not a positive number"),
        ("simulate trace.jsonl --warmup soon", "--warmup: 'soon'"),
        ("simulate trace.jsonl --warmup 1h", "leaves none"),
        ("simulate trace.jsonl --config absent.toml", "absent.toml"),
        ("simulate trace.jsonl --wrokers 3", "--wrokers"),
        ("simulate trace.jsonl --hardware llama", "neither a file nor a preset (gpt-oss-120b-h200, llama-70b-h100x4,"),
        ("simulate trace.jsonl --hardware folder.png", "Is a directory"),
        ("simulate trace.jsonl --sessions 5", "go together"),
        ("simulate trace.jsonl --host-capacity 5", "less than one of the trace's blocks"),
        ("simulate trace.jsonl --target ttft=5", "with a unit"),
        ("simulate trace.jsonl --target p99=5s", "ttft, tpot or both"),
        ("plan trace.jsonl", "required: --target"),
        ("plan trace.jsonl --target ttft=5s --share 90", "write 0% to 100%"),
        ("plan trace.jsonl --target ttft=5s --hardware llama-8b-h100 --policy least_dely", "did you mean"),
        ("plan trace.jsonl --target ttft=5s", "as in --hardware llama-70b-h100x4"),
        ("plan trace.jsonl --target ttft=5s --prefill-rate 10k", "as in --hardware llama-70b-h100x4"),
        ("simulate two\nlines", r"two\nlines: No such file"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(capsys, trace, arguments, cause):
    Path("broken.jsonl").write_text(lines(MOONCAKE) + '{"timestamp": 5')
    Path("folder.png").mkdir()
    assert main(arguments.split(" ") if arguments else []) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err


def test_progress_is_shown_on_a_terminal(monkeypatch, trace):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert main(["simulate", trace]) == 0
    assert "0%|" in sys.stderr.getvalue()
    assert main([*PLAN, "--target", "ttft=9s"]) == 0
    assert "least_delay, 1 worker: 100.0% within the target" in sys.stderr.getvalue()


def test_python_m_reads_gzip_from_standard_input():
    done = subprocess.run(
        [sys.executable, "-m", "radixlib", "curve", "-", "--capacity", "1M", "--eviction", "lru", "--json"],
        input=gzip.compress(lines(MOONCAKE).encode()),
        capture_output=True,
        cwd=Path(__file__).parents[2],
        check=True,
    )
    assert (json.loads(done.stdout)["results"][0]["hit_tokens"], done.stderr) == (2560, b"")


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        (["curve", "--eviction", "lru,optimal"], {"lru", "optimal", "unlimited: 52.1%"}),
        (["simulate", "--policy", "random,kv_cost", "--workers", "1,2"], {"random", "kv_cost", "workers 2", "52.1"}),
        (
            ["plan", "--hardware", "llama-8b-h100", "--policy", "random,kv_cost", "--target", "ttft=1s"],
            {"random: 1 worker", "kv_cost: 1 worker", "goal: 90%"},
        ),
    ],
)
def test_a_plot_shows_the_results_and_a_files_name_stays_text(run, trace, arguments, labels):
    pytest.importorskip("matplotlib")
    name = str(Path(trace).rename("$x^$ & y.jsonl"))
    run(*arguments, name, "--plot", "chart.svg")
    assert {name, *labels} <= set(ElementTree.parse("chart.svg").getroot().itertext())


def test_plots_from_python(tmp_path):
    pytest.importorskip("matplotlib")
    trace = read(MOONCAKE)
    plot(curve(trace, [1024]), tmp_path / "chart.PNG")
    assert (tmp_path / "chart.PNG").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(TypeError, match="must all come from"):
        plot([*curve(trace), simulate(trace)], tmp_path / "mixed.png")


@pytest.mark.filterwarnings("error")
def test_an_svg_keeps_a_title_in_any_script(tmp_path):
    pytest.importorskip("matplotlib")
    points = curve(read(MOONCAKE), [1024])
    plot(points, tmp_path / "chart.svg", title="日本")
    assert "日本" in ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()


def test_a_plot_that_fails_leaves_the_old_chart(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")

    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError("No space left on device")

    (tmp_path / "chart.svg").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        plot(curve(read(MOONCAKE), [1024]), tmp_path / "chart.svg")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("chart.svg", "old")]


def test_a_plot_without_the_extra_says_how_to_install_it(capsys, monkeypatch, trace):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["curve", trace, "--plot", "chart.png"]) == 2
    assert "pip install '.[plot]'" in capsys.readouterr().err


def test_a_plan_with_a_spare_says_how_it_does_without(run, trace):
    text = run(*PLAN, "--target", "ttft=5s", "--spare", "1")
    assert "You need 2 workers" in text and "With 1 down, 100.0% still do." in text


def test_a_bare_simulation_compares_policies_and_its_plot_names_the_hardware(run, trace):
    assert all(name in run("simulate", trace, "--plot", "a.svg") for name in ("round_robin", "least_delay"))
    assert "llama-70b-h100x4" in Path("a.svg").read_text("utf-8")
    assert "round_robin" not in run("simulate", trace, "--workers", "2")


def test_rows_that_are_left_out_are_counted(run, trace):
    Path(trace).write_text(lines([{"prompt": "hi"}, {"prompt": "hi", "status": 500}]))
    assert "left out: 1 row(s) that failed" in run("curve", trace)
