"""The manual's links lead somewhere, and its commands are ones that the program takes."""

import argparse
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "model_repo/README.md", *sorted(ROOT.glob("docs/*.md"))]
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_commands_have_only_flags_that_exist(page):
    text = page.read_text().replace("\\\n", " ")
    shown = re.findall(r"(?:^ *(?:\$ )?|&& |`|bundle/run )fleetmark ([a-z]+ [^`&|#\n]*)", text, re.M)
    for name, *words in map(shlex.split, shown):
        parser = argparse.ArgumentParser()
        import_module(f"fleetmark.commands.{name}").add_arguments(parser)
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert flags <= parser._option_string_actions.keys(), (name, *words)
