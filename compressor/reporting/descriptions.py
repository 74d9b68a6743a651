"""Summaries of a report that the terminal output and the HTML report share."""

from compressor.core.escaping import escape_control_characters
from compressor.core.settings.declaration import format_flag
from compressor.reporting.schema import GoalResult, Report


def describe_goal(goal: GoalResult) -> str:
    """Return one line, without a final period or control characters."""
    requested = f"{format_flag(goal['name'])} {goal['asked']:g}"
    if not goal["met"]:
        miss_reason = escape_control_characters(goal["obstacle"])
        return f"Goal missed: {requested} got to {goal['reached']:.3g}; {miss_reason}"
    template = {
        "speedup": "measured {:.2f}×",
        "max_drop": "the loss on the validation data is at most {:.2f}, at {:.0%} confidence",
        "params": "kept {:.3f} of the parameters",
    }.get(goal["name"], "kept {:.3f} of the MACs")
    if goal["is_predicted"]:
        template = (
            "{:.2f}× is predicted for the table's machine, until `gatecut bench` confirms it there"
        )
    return f"Goal met: {requested}; {template.format(goal['reached'], goal.get('confidence'))}"


def describe_gain(report: Report) -> str:
    """Return a sentence that splits the speed-up by transform."""
    gain, int8 = report["gain"], report["int8"]
    parts = [f"{gain['pruning']:.2f}× from pruning"]
    parts += [f"{gain['exact']:.2f}× from exact graph savings"] if gain["exact"] else []
    parts += [f"{gain['int8']:.2f}× from {int8['kind']} INT8"] if int8 else []
    return f"The gain is {', '.join(parts)}."


def describe_quantized_dense(report: Report) -> dict[str, float] | None:
    """Return the latency, speed-up and validation score of the uncut INT8 candidate, if any."""
    candidates = report.get("candidates")  # absent from reports that earlier releases stored
    if not candidates or (uncut := candidates[0])["int8"] == "none":
        return None
    return {
        "median_ms": report["dense"]["median_ms"] / uncut["speedup"],
        "speedup": uncut["speedup"],
        "val": report["scores"]["val"]["dense"] - uncut["drop"],
    }
