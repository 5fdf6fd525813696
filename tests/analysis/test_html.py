import html
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from plotly.graph_objects import Figure

from fleetmark.analysis.runs import load_runs
from fleetmark.html.page import sections
from tests.analysis.made_up import fixed_rate, offline, probe, records, searched

MARKUP = '</script><img src=x onerror="document.title=1"><a href="#top">m</a>'
SERVER = {"queue_ms": 1.5, "compute_infer_ms": 3, "gpu_utilization": 0.8, "power_w": 300}
CHARTS = [
    "Throughput per batch size",
    "Latency per batch size",
    "Latency against offered load, batch 1",
    "Latency tail",
    "Latency over time",
    "Where the time went",
    "GPU use",
]


def model(name="resnet50", **changes):
    latencies = np.full(2000, 4.0)
    latencies[1000:1020] = 50  # a stall halfway through
    probes, kept = (
        [probe(100, 5, 1), probe(200, 14, 1), probe(400, 900, 1)],
        records(latencies, 10, failed=[7]),
    )
    return [
        offline(300, model=name, server=SERVER),
        offline(900, model=name, batch_size=8, server=SERVER, **changes),
        searched(200, 400, probes, model=name, server=SERVER, records=kept),
    ]


def charts_of(run):
    blocks = (block for section in sections(load_runs([run]), None) for block in section.blocks)
    return {
        chart.title: Figure(chart.figure) for block in blocks if isinstance(block, list) for chart in block
    }


def test_the_charts_show_the_measured_figures(saved):
    charts = charts_of(saved(*model()))
    assert list(charts) == CHARTS
    throughput, _, load, tail, over_time, spent, gpu = charts.values()
    assert {trace.name: trace.y for trace in throughput.data} == {"offline": (300, 900), "server": (200,)}
    bound, capacity = load.layout.shapes
    assert (bound.y0, capacity.x0) == (15, 200)
    assert {trace.name: trace.x for trace in load.data[2:]} == {"passed": (100, 200), "failed": (400,)}
    assert (tail.data[0].y[0], tail.data[0].y[-1]) == (4, 50)
    slowest, *_, failures = over_time.data
    assert [round(x) for x, y in zip(slowest.x, slowest.y, strict=True) if y == 50] == [5]
    assert failures.text == ("1 failed",)
    assert {trace.name: trace.x[0] for trace in spent.data if trace.x[0]} == {
        "queue": 25,
        "compute": 50,
        "transport": 25,
    }
    assert gpu.data[0].x == (80, 80, 80)


def test_a_fixed_rate_is_not_drawn_as_a_capacity(saved):
    charts = charts_of(saved(*model(), fixed_rate(150, batch_size=8)))
    assert list(charts) == CHARTS
    drawn = {trace.name: trace.x for trace in charts["Throughput per batch size"].data}
    assert drawn == {"offline": ("1", "8"), "server": ("1",), "server at a fixed rate": ("8",)}
    assert {trace.name for trace in charts["Latency per batch size"].data} == set(drawn)


def test_damaged_records_cost_only_their_charts(cli, saved):
    run = saved(*model())
    for column in run.glob("records/*/done.npy"):
        column.write_bytes(b"damaged")
    page = cli("report", run, "--format=html").out
    assert "Charts are missing: cannot read the records" in page and "<h3>Where the time went" in page


@pytest.mark.parametrize("models", [1, 12])
def test_chromium_draws_every_chart_offline_and_names_stay_text(cli, saved, file, tmp_path, models):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    points = model(MARKUP, reasons=[MARKUP], transport=MARKUP)
    points += [point for n in range(1, models) for point in model(f"model_{n}")]
    sizing = ["--traffic", file("time,qps\n00:00,100\n12:00,1600\n")] if models == 1 else []
    report = tmp_path / "report.html"
    assert cli("report", saved(*points), "--out", report, *sizing).status == 0
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update enable-logging=stderr virtual-time-budget=60000 dump-dom"
    flags += " no-sandbox" if os.geteuid() == 0 else ""
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run([*command, report.as_uri()], capture_output=True, text=True, check=True)

    # The page's policy forbids every download, so an attempt at one would be on the console too.
    assert [line for line in shown.stderr.splitlines() if "CONSOLE" in line] == []
    page = re.sub(r"<script.*?</script>", "", shown.stdout, flags=re.DOTALL)
    page = re.sub(r' data-unformatted="[^"]*"', "", page)
    assert 'data-drawn="all"' in page
    assert (
        page.count('class="cartesianlayer"') == page.count("<figure") == models * len(CHARTS) + bool(sizing)
    )
    answer = "<strong>10 GPUs" if sizing else "p99 within 15 ms"
    assert page.index(answer) < page.index("<figure") < page.index("<h2>How it was measured")
    assert f"<h2>{html.escape(MARKUP, quote=False)}" in page
    assert "<img" not in page and 'href="#top">' not in page.replace("&gt;", "")


def test_only_runs_that_share_a_point_with_the_baseline_are_compared(saved):
    runs = load_runs([saved(offline(100)), saved(offline(5, model="bert")), saved(offline(200))])
    (comparison,) = (section for section in sections(runs, None) if section.title == "Comparison")
    titles = " ".join(table.title for table in comparison.blocks)
    assert runs[2].name in titles and runs[1].name not in titles


def test_cards_of_one_model_say_what_sets_them_apart(saved):
    run = saved(offline(100), offline(50, transport="http"), offline(9, shapes={"image": [9]}))
    assert [
        (card.subject.split(", ", 1)[1], card.figure) for card in sections(load_runs([run]), None)[0].cards
    ] == [
        ("grpc, image 224x224x3", "100 samples/s"),
        ("http, image 224x224x3", "50.0 samples/s"),
        ("grpc, image 9", "9.00 samples/s"),
    ]
