"""The JSON report, the HTML report and terminal output."""
