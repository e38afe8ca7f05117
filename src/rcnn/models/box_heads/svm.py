"""The head of R-CNN and SPPNet: per class, a linear SVM on fc7 and a ridge regressor on the pooled features."""

import torch
from torch import Tensor

from rcnn.models.box_heads.bodies import create_linear
from rcnn.models.box_heads.softmax import SampledRegions, SoftmaxHead
from rcnn.models.part import LossTerm


class SVMHead(SoftmaxHead):
    """The softmax serves only to fine-tune the network. `training/linear_models.py` then fits the other two layers."""

    def add_output_layers(self, class_count: int) -> None:
        self.svm = create_linear(self.settings.width, class_count, 0).requires_grad_(False)
        self.box_regressor = create_linear(self.pooler.output_width, 4 * class_count, 0).requires_grad_(False)

    def predict_pooled(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        return self.svm(self.body(pooled)).float().sigmoid(), self.box_regressor(pooled).float()

    def describe_prediction(self) -> str:
        return "An SVM for each class scores each region, and a ridge regressor corrects its box."

    def compute_box_losses(self, hidden: Tensor, sampled: SampledRegions) -> list[LossTerm]:
        return []

    def get_class_rows(self, class_index: int | None) -> dict[str, slice]:
        svm_rows = slice(0, 0) if class_index is None else slice(class_index, class_index + 1)
        return super().get_class_rows(class_index) | {"svm": svm_rows}

    @torch.no_grad()
    def finalize_interrupted(self) -> None:
        """Substitute each class's log-odds against the background for the SVM that was never fitted."""
        self.svm.load_state_dict({name: value[1:] - value[:1] for name, value in self.classifier.state_dict().items()})
