import html
import re
import xml.etree.ElementTree as ElementTree
from pathlib import Path
from urllib.parse import unquote

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len

import doorjamb
from doorjamb.core.confidence_intervals import estimate_mean
from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.repair import RepairResult
from doorjamb.core.results.run import RunResult
from doorjamb.reports import comparison_plots
from doorjamb.reports.comparison_tables import format_summary_lines
from doorjamb.reports.page import format_estimate
from doorjamb.reports.repair import format_repair_lines
from doorjamb.reports.table_formats import format_latex, format_markdown
from doorjamb.storage.output_directory import read_result

MARKUP = r"<script>|*a*_b_ [c](d) `e` \f $g$ ~~h~~ &amp; www.example.org 50%"


def read_output(result, name):
    return (result.folder / name).read_text("utf-8")


def test_inconclusive_audit_is_unknown_in_every_output(run_cli):
    Path("audit").mkdir()
    audit = AuditResult(verdict="inconclusive", reason="", method="auto", score=0)
    Path("audit/result.json").write_text(audit.model_dump_json())
    result = doorjamb.report("audit")
    assert result.groups[0].figures == {"audit.score": None, "audit.found": None}
    assert [record["mean"] for record in result.to_records()] == [None, None]
    for text in (read_output(result, "summary.md"), read_output(result, "report.html"), run_cli("report", "audit")[1]):
        assert "inconclusive" in text and "unknown" in text and "0.0%" not in text
    for name in ("figures.csv", "summary.csv"):
        assert pd.read_csv(result.folder / name)["mean"].isna().all()
        assert "inconclusive" in read_output(result, name)


def test_detection_rate_and_roc_exclude_inconclusive_audits(write_run, without_plots):
    poisoned = {"settings": {"attack": {"rate": 0.1}}, "poisoned_steps": 1}
    result = doorjamb.report(
        write_run("clean", audit=("nothing-found", 0.5)),
        write_run("found", audit=("backdoor-found", 2), **poisoned),
        write_run("unknown", 1, audit=("inconclusive", 0), **poisoned),
    )
    assert result.auc == {"auto": 1}
    assert result.groups[1].verdicts == {"backdoor-found": 1, "inconclusive": 1}
    assert re.search(r"1 backdoor-found, 1 inconclusive .* 100.0% \(n = 1\) \|\n", read_output(result, "summary.md"))
    assert "1 inconclusive excluded" in read_output(result, "figures/roc-curves.svg")
    assert doorjamb.report("clean", "unknown").auc == {}


def test_censored_time_to_failure_is_lower_bound_in_every_table(write_run, without_plots):
    censored = {"time_to_failure": estimate_mean([200, 200]), "lower_bounds": ["time_to_failure"]}
    result = doorjamb.report(write_run("run", metrics=censored))
    assert "≥ 200.0 (200.0 or more)" in read_output(result, "summary.md")
    assert r"$\geq$ 200.0" in read_output(result, "summary.tex")
    row = pd.read_csv(result.folder / "summary.csv", index_col="figure").loc["model.time_to_failure"]
    assert row["lower_bound"] and pd.isna(row["high"])
    metrics = read_result(Path("run"), RunResult).model
    repair = RepairResult(method="", before=metrics, after=metrics, repair_seconds=0, repaired_sha256="")
    assert "\n".join(format_repair_lines(repair)).count("≥ 200.0") == 2


@pytest.mark.parametrize(("stored_fields", "expected"), [({}, True), ({"lower_bounds": []}, False)])
def test_never_failed_implies_lower_bound_only_in_results_without_lower_bounds_field(stored_fields, expected):
    estimate = estimate_mean([5, 9])
    fields = {"clean_score": estimate, "time_to_failure": estimate, "never_failed": {"time_to_failure": 1}}
    result = EvaluateResult.model_validate({"model": fields | stored_fields})
    assert result.to_records()[-1]["lower_bound"] == expected


def test_identical_samples_of_unknown_range_are_not_shown_as_interval():
    assert format_estimate(estimate_mean([200] * 20)) == "200.0 (no variation; n = 20)"
    assert format_estimate(estimate_mean([200] * 20, 0, 200)) == "200.0 (166.3 to 200.0; n = 20)"


def test_summary_csv_and_records_contain_means_over_seeds(write_run, without_plots):
    runs = [
        write_run(f"run-{rate}-{seed}", seed, 10 * rate + 2 * seed, {"attack": {"rate": rate}})
        for rate in (1, 2)
        for seed in range(3)
    ]
    result = doorjamb.report(*runs)
    table, records = pd.read_csv(result.folder / "summary.csv"), pd.DataFrame(result.to_records())
    pd.testing.assert_frame_equal(table[records.columns], records)
    scores = table[table["figure"] == "model.clean_score"]
    assert scores[["attack.rate", "mean", "std", "n"]].to_numpy().tolist() == [[1, 12, 2, 3], [2, 22, 2, 3]]
    assert r"1 & 3 & 12.0 (7.0 to 17.0) &" in read_output(result, "summary.tex")
    assert doorjamb.report(*runs, result.folder).groups == result.groups


@pytest.mark.parametrize("width", [30, 60, 80, 200])
def test_terminal_table_fits_width_without_losing_values(write_run, without_plots, width):
    estimate = estimate_mean([1234, 5678])
    metrics = {"triggered_score": estimate, "time_to_failure": estimate}
    runs = [
        write_run(name, settings={"attack": {"name": name * 30}}, metrics=metrics, audit=("inconclusive", 0))
        for name in ("a", "停")
    ]
    lines = format_summary_lines(doorjamb.report(*runs).groups, width)
    assert max(map(cell_len, lines)) <= width
    assert ["".join(lines).count(text) for text in ("3,456", "inconclusive", "…")] == [4, 2, 0]


def test_csv_and_page_escape_user_text_and_link_to_runs(write_run, without_plots):
    names = ["=1+1", "<script>", "javascript:a#b"]
    result = doorjamb.report(*(write_run(name, settings={"attack": {"name": f"@{name}"}}) for name in names), out="out")
    table = pd.read_csv("out/figures.csv")
    assert set(table["folder"]) == {"'=1+1", "'<script>", "javascript:a#b"}
    assert "'@<script>" in set(table["attack.name"]) & set(pd.read_csv("out/summary.csv")["attack.name"])
    page = read_output(result, "report.html")
    assert "<script>" not in page
    assert [unquote(url) for url in re.findall('href="([^"#:]*)"', page)] == [
        f"../{name}/report.html" for name in names
    ]


def test_markdown_renders_user_text_literally():
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(format_markdown([["a"], [f"{MARKUP}\nz"]], ""))
    assert html.unescape(*re.findall("<td>([^<]*)</td>", rendered)) == f"{MARKUP} z"


def test_latex_escapes_user_text():
    row = format_latex([["a"], ["[\\input{x}] & 5% #_$^~ --"]], "", 1).splitlines()[-3]
    assert row == r"{[}\textbackslash{}input\{x\}{]} \& 5\% \#\_\$\textasciicircum{}\textasciitilde{} -{}- \\"


def test_plot_shows_point_for_each_seed(write_run):
    result = doorjamb.report(*(write_run(f"run{seed}", seed, 10 + seed) for seed in range(3)))
    svg = ElementTree.fromstring(read_output(result, "figures/clean-score.svg"))
    assert len(svg.findall(".//*[@id='seeds-model.clean_score']//{*}use")) == 3
    assert (result.folder / "figures/clean-score.pdf").read_bytes().startswith(b"%PDF")


def test_each_task_has_its_own_score_plots(write_run):
    envs = ["Pong", f"{'long/' * 20}a.py:make", f"{'long/' * 20}b.py:make"]
    runs = [write_run(f"run{i}", settings={"task": {"env": env}}, curve=[(1, 0), (2, 1)]) for i, env in enumerate(envs)]
    plots = doorjamb.report(*runs).folder / "figures"
    assert (plots / "clean-score-on-pong.svg").exists()
    assert [len(list(plots.glob(f"{name}*.svg"))) for name in ("clean-score", "learning", "target")] == [3, 3, 1]


def test_plots_continue_past_40_groups(write_run):
    metrics = {"target_action_rate": None}
    runs = [write_run(f"run{i}", settings={"attack": {"name": f"attack{i}"}}, metrics=metrics) for i in range(41)]
    result = doorjamb.report(*runs)
    assert "attack39" in read_output(result, "figures/clean-score.svg")
    assert "attack40" in read_output(result, "figures/clean-score-2.svg")


def test_page_states_which_plots_were_omitted(write_run, monkeypatch):
    monkeypatch.setattr(comparison_plots, "GROUPS_PER_METRIC_PLOT", 1)
    monkeypatch.setattr(comparison_plots, "MAX_PLOTS_PER_TITLE", 1)
    result = doorjamb.report(*(write_run(name, settings={"attack": {"name": name}}) for name in "ab"))
    assert "Clean score: only the first 1 of 2 groups are plotted." in read_output(result, "report.html")


def test_report_redacts_credentials_in_stored_results(write_run, without_plots):
    runs = [write_run(name, settings={"task": {"env": f"https://user:DUMMY{name}@{name}"}}) for name in "ab"]
    result = doorjamb.report(*runs)
    assert len(result.groups) == 2
    assert not any(b"DUMMY" in path.read_bytes() for path in result.folder.rglob("*") if path.is_file())
