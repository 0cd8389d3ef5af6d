"""Saving the subset's data card."""

from stepsift.reports.card import render_data_card
from stepsift.settings import Settings
from stepsift.utils.console import escape_control_characters
from stepsift.utils.redaction import redact
from stepsift.utils.storage import write_text
from stepsift.workspace.paths import Workspace


def write_data_card(workspace: Workspace, settings: Settings) -> None:
    """Write the card with secrets masked and control characters escaped."""
    card = render_data_card(settings, workspace.artifacts)
    write_text(escape_control_characters(redact(card)), workspace.data_card)
