"""Running a model on every image of a data set. An unreadable image is an error: skipping it would change the score."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from PIL import Image

from rcnn.console import create_progress_bar, log_message
from rcnn.data import Dataset, read_image
from rcnn.data.images import crop_image
from rcnn.detections import Detections
from rcnn.errors import RcnnError
from rcnn.evaluation import ProposalQuality, compute_proposal_quality
from rcnn.inference.predictor import Predictor, raise_errors
from rcnn.inference.tiles import compute_tile_boxes
from rcnn.process_group import ProcessGroup
from rcnn.settings.proposal_generators import CANDIDATES_PER_PROPOSAL

if TYPE_CHECKING:
    from rcnn.models.model import Model


def predict_dataset(
    model: Predictor,
    dataset: Dataset,
    group: ProcessGroup,
    tile: int | None = None,
    max_detections: int | None = None,
    with_proposals: bool = False,
) -> list[Detections]:
    """Return each image's detections at threshold 0, as `rcnn predict` writes them to its results file.

    `max_detections` can only raise the model's limit, since a lower one would change the standard AP.
    """
    _check_classes(model, dataset)
    if max_detections is not None and max_detections <= model.max_detections:
        max_detections = None

    def predict_shard(paths: Sequence[str]) -> Iterator[Detections]:
        results = model.predict_stream(
            paths, 0, tile, max_detections=max_detections, adapt_limits=True, with_proposals=with_proposals
        )
        return raise_errors(results)

    return _map_with_progress(predict_shard, dataset.paths, group, Detections, "detecting")


def evaluate_proposals(
    model: Predictor, dataset: Dataset, detections: Sequence[Detections], limit: int, group: ProcessGroup
) -> ProposalQuality:
    """Score `limit` proposals for each image, or for each tile where the image's `detections` came from tiles."""
    settings = {"search.limit": limit} if model.max_proposals is None else {"rpn.test_proposals": limit}
    if model.max_proposals is not None and limit > model.max_proposals:
        settings["rpn.test_candidates"] = max(model.config.rpn.test_candidates, CANDIDATES_PER_PROPOSAL * limit)
    proposal_model = cast("Model", model).with_settings(settings)

    def propose_shard(shard: Sequence[Detections]) -> Iterator[np.ndarray]:
        for image_detections in shard:
            image = read_image(cast(str, image_detections.path), model.metadata.intensity_mapping)
            yield _propose_in_tiles(proposal_model, image, image_detections.tile)
            del image  # a huge image must be freed before the next one is decoded

    proposals = _map_with_progress(propose_shard, detections, group, np.ndarray, "proposing")
    return replace(compute_proposal_quality(dataset, proposals, max(limit, *map(len, proposals))), limit=limit)


def _propose_in_tiles(model: "Model", image: Image.Image, tile_size: int) -> np.ndarray:
    if not tile_size:
        return model.propose(image)
    tile_boxes = compute_tile_boxes(*image.size, tile_size)
    return np.concatenate([model.propose(crop_image(image, box.tolist())) + np.tile(box[:2], 2) for box in tile_boxes])


def _map_with_progress[Item, Result](
    function: Callable[[Sequence[Item]], Iterable[Result]],
    items: Sequence[Item],
    group: ProcessGroup,
    result_type: Any,
    description: str,
) -> list[Result]:
    with create_progress_bar() as progress_bar:
        results = group.map_shards(function, items, result_type)
        return list(progress_bar.track(results, len(items), description=description))


def _check_classes(model: Predictor, dataset: Dataset) -> None:
    labelled_classes = [dataset.classes[label] for label in np.unique(dataset.labels)]
    unknown_classes = [name for name in labelled_classes if name not in model.classes]
    if not unknown_classes:
        return
    if unknown_classes == labelled_classes:
        raise RcnnError(
            f"{dataset.source}: has none of the model's classes, {list(model.classes)}, but {labelled_classes}"
        )
    log_message(f"The model lacks the classes {', '.join(unknown_classes)}, whose AP will be 0.")
