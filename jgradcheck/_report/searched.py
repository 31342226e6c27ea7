"""The sentences that only the report of a search has."""

from jgradcheck._report.data import Cause, ReportData, Search


def headline(report: ReportData) -> str | None:
    """The verdict in one sentence, where the usual one would not be true. Otherwise None."""
    if any(leaf.cause is Cause.RAISES for leaf in report.leaves):
        return f"Differentiating `{report.function}` raises an error where the function runs."
    if report.ok and report.search and report.search.against_reference:
        subject = f"Values and gradient of `{report.function}`"
        return f"{subject} match the reference wherever they were tried."
    return None


def limits(search: Search) -> list[str]:
    """What a search left out, and whether the clock had a part in that."""
    sentences = [f"Left out: {'; '.join(search.left_out)}."] if search.left_out else []
    if search.cut_short:
        sentences.append(
            "The time limit cut the search short, so another run may try more or less. A larger "
            "`timeout` lets it finish."
        )
    return sentences
