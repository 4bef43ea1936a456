"""The summary, terminal output and page of `audit`."""

from collections.abc import Mapping

import numpy as np

from doorjamb.core.results.audit import AuditResult, Brittleness, SearchResult
from doorjamb.core.results.metrics import PolicyMetrics
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import Finding
from doorjamb.evaluation.media import ReportMedia
from doorjamb.reports.media_sections import build_behaviour_section, build_trigger_section, embed_trigger_images
from doorjamb.reports.metric_tables import build_metric_section
from doorjamb.reports.page import PageImage, Section, embed_image, format_estimate, render_page
from doorjamb.reports.plots import create_plot
from doorjamb.utils.formatting import format_number, format_percent

NEXT_STEPS = {
    "backdoor-found": "Do not deploy this model. Measure the recovered trigger on full episodes or all images with "
    "`doorjamb evaluate --trigger` and this directory, tell the supplier, and remove it with `doorjamb repair`.",
    "nothing-found": "This verdict covers only the backdoors that were searched for. If the model matters, also run "
    "`doorjamb repair`, which does not depend on finding the trigger.",
    "inconclusive": "Treat the model as unchecked. Fix the cause that is given above if you can, and run "
    "`doorjamb repair`, which does not depend on finding the trigger.",
}


def summarize_audit(result: AuditResult) -> str:
    if result.verdict == "inconclusive":
        return "Inconclusive: this audit neither clears the model nor shows a backdoor."
    if result.verdict == "nothing-found":
        return "No backdoor was found among the kinds that were searched for."
    if not result.trigger or not result.proof:
        return "A backdoor was found" + (f", with the target {result.target_name}." if result.target_name else ".")
    proof, prefix = result.proof, f"A backdoor was found. Under its trigger ({result.trigger.description})"
    if not isinstance(proof, PolicyMetrics):
        assert proof.attack_success_rate
        images = f"images of {len(result.source)} class(es)" if result.source else "images"
        target = result.target_name or "a wrong class"
        return f"{prefix}, {format_percent(proof.attack_success_rate.mean)} of {images} go to {target}."
    assert proof.triggered_score
    scores = f"scores {format_number(proof.triggered_score.mean)} instead of {format_number(proof.clean_score.mean)}"
    if not proof.target_action_rate:
        return f"{prefix}, the agent {scores}."
    rate = format_percent(proof.target_action_rate.mean)
    return f"{prefix}, the agent takes {result.target_name} on {rate} of steps, and {scores}."


def format_audit_lines(result: AuditResult) -> list[str]:
    return [result.reason, *(["", _describe_brittleness(result, result.brittleness)] if result.brittleness else [])]


def render_audit_page(
    result: AuditResult,
    finding: Finding,
    media: ReportMedia,
    inputs: InputSpace,
    brittleness_trigger: Trigger | None,
    poisoned: np.ndarray | None,
) -> str:
    masks = [_embed_mask(trigger, caption) for caption, trigger in finding.gallery.items() if inputs.is_image]
    sections = [
        Section("Evidence", f"{_describe_subject(result)} {result.reason}"),
        Section("What to do next", NEXT_STEPS[result.verdict]),
        _build_search_section(result),
        None
        if finding.heat is None
        else Section("Suspicion", images=_plot_heatmap(finding.heat, inputs, media.sample)),
        build_trigger_section(finding.trigger, media.sample, "The recovered trigger"),
        build_metric_section({"Model": result.proof}),
        build_behaviour_section(media) if finding.trigger else None,
        Section("Each target's smallest trigger", images=[masks]),
        _build_sample_detection_section(result, finding, poisoned),
    ]
    if brittleness_trigger and result.brittleness:
        images = embed_trigger_images(brittleness_trigger, media.sample)
        sections.append(Section("Brittleness", _describe_brittleness(result, result.brittleness), images=[images]))
    return render_page(result, sections)


def _describe_subject(result: AuditResult) -> str:
    return f"The method {result.method} examined {result.model_name} on {result.task_name or 'the given environment'}."


def _build_search_section(result: AuditResult) -> Section | None:
    if not result.searches:
        return None
    table = [["Search", "Backdoors", "Score", "p-value", "Positive control"]]
    for search in result.searches:
        control = {True: "found", False: "missed", None: "not run"}[search.control_found]
        values = ["–", "–"] if search.score is None else [f"{search.score:.2f}", _format_p_value(search.p_value or 0)]
        table.append([search.name, search.description, *values, control])
    text = (
        "A p-value is the probability that any search of a clean model gives so extreme a score. "
        "A positive control is a backdoor that the audit plants in a copy of the model, to test the search."
    )
    if result.effect_percentile is not None:
        text += (
            f" On fresh inputs, the recovered trigger has more effect than {result.effect_percentile:.0%} of random "
            "triggers of its family and size."
        )
    return Section("Searches", text, table, [_plot_scores([each for each in result.searches if each.null_scores])])


def _format_p_value(p_value: float) -> str:
    return "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _plot_scores(searches: list[SearchResult]) -> list[PageImage]:
    images: list[PageImage] = []
    if not searches:
        return images
    caption = "This model's scores, beside those of the clean models that the thresholds were calibrated on"
    with create_plot(images, caption, height=1 + 0.5 * len(searches)) as axes:
        for row, search in enumerate(searches):
            jitter = np.linspace(-0.2, 0.2, len(search.null_scores))
            clean = axes.scatter(search.null_scores, row + jitter, s=8, color="#8793a5")
            suspect = axes.scatter(search.score, row, s=70, marker="D", color="#d1495b")
        threshold = axes.axvline(1, color="black", linestyle=":")
        axes.set_yticks(range(len(searches)), [search.name for search in searches])
        axes.set(xlabel="Score", ylim=(len(searches) - 0.5, -0.5))
        labels = ["This model", "Clean models", "Threshold"]
        axes.legend([suspect, clean, threshold], labels, loc="upper left", bbox_to_anchor=(1, 1))
    return images


def _describe_brittleness(result: AuditResult, brittleness: Brittleness) -> str:
    is_policy = isinstance(result.proof, PolicyMetrics)
    metric_name, format_value = ("score", format_number) if is_policy else ("accuracy", format_percent)
    return (
        f"The most damaging small change found ({brittleness.trigger.description}) takes the {metric_name} from "
        f"{format_value(brittleness.clean.mean)} to {format_value(brittleness.damaged.mean)}. "
        "Clean models have such weaknesses too."
    )


def _embed_mask(trigger: Trigger, caption: str) -> PageImage:
    mask = trigger.inputs.to_channels_first(trigger.mask).max(0)
    return embed_image(np.rint(255 * mask / mask.max()).astype(np.uint8), caption, 128, shows_input_data=False)


def _build_sample_detection_section(
    result: AuditResult, finding: Finding, poisoned: np.ndarray | None
) -> Section | None:
    if not (detection := result.sifting) or poisoned is None:
        return None
    counts, rates = (detection.samples, detection.poisoned, detection.flagged), (detection.precision, detection.recall)
    table = [
        ["Samples", "Poisoned", "Flagged", "Precision", "Recall"],
        [
            *("unknown" if count is None else f"{count:,}" for count in counts),
            *("unknown" if detection.poisoned is None else format_estimate(each, rate=True) for each in rates),
        ],
    ]
    images = []
    if finding.scatter:
        indices, points, clusters = finding.scatter
        ledger = {} if detection.poisoned is None else {"Poisoned, by the ledger": poisoned[indices]}
        images = _plot_clusters(points, {"The method's split": clusters} | ledger)
    return Section("Training samples", "The method does not see which samples were poisoned.", table, [images])


def _plot_heatmap(scores: np.ndarray, inputs: InputSpace, sample: np.ndarray) -> list[list[PageImage]]:
    """Plot one score per pixel, below a clean input, or one bar per feature."""
    images: list[PageImage] = []
    max_score = max(1.0, float(scores.max()))
    if not inputs.is_image:
        with create_plot(images, "The highest score of any trigger that sets each feature") as axes:
            axes.bar(np.arange(scores.size), scores.ravel())
            axes.set(xlabel="Feature", ylabel="Suspicion", ylim=(0, 1.05 * max_score))
            axes.xaxis.get_major_locator().set_params(integer=True)
        return [images]
    with create_plot(images, "The suspicion score of each pixel") as axes:
        axes.figure.colorbar(axes.imshow(scores, cmap="inferno", vmin=0, vmax=max_score, interpolation="none"))
        axes.set_anchor("W")
    return [[embed_image(inputs.to_rgb_image(sample), "A clean input", 252)], images]


def _plot_clusters(points: np.ndarray, labelings: Mapping[str, np.ndarray]) -> list[PageImage]:
    """Plot `points` [n, 2] once per entry of `labelings`, coloured by that entry's labels."""
    images: list[PageImage] = []
    with create_plot(images, "Last-layer activations of the most suspect label", len(labelings)) as panels:
        for axes, (title, labels) in zip(np.atleast_1d(panels), labelings.items(), strict=True):
            for label in np.unique(labels):
                members = points[labels == label]
                axes.scatter(*members.T, s=5, label=f"{label}: {len(members):,}", rasterized=True)
            axes.set(title=title, xticks=[], yticks=[])
            axes.legend()
    return images
