"""A run as one self-contained HTML page."""

from micefleet.report.page import render_figures, render_report, render_summary

__all__ = ["render_figures", "render_report", "render_summary"]
