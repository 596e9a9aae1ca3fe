from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from flower_base.errors import UserError
from flower_base.node.identity import NodeIdentity
from flower_base.storage.store import Store
from flower_onoc import OnocClassifier, Owner
from flower_onoc.distortions import Vgg
from flower_onoc.encoders.pretrained import PretrainedEncoder
from flower_onoc.samples import Images
from tests.onoc.federation import create_runtime, load_digit_images, run_job

transformers = pytest.importorskip("transformers")

LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
LAYER |= {"num_attention_heads": 2}
VISION = LAYER | {"image_size": 16, "patch_size": 4}
MULTIMODAL = {"vision_config": VISION, "text_config": LAYER | {"vocab_size": 8}}
SQUARE = {"height": 16, "width": 16}
CROPPED = {"size": {"shortest_edge": 20}, "crop_size": SQUARE}
PHOTOS = list(np.random.default_rng(0).integers(0, 256, (3, 24, 40, 3), dtype=np.uint8))


def get_classifier_input(model, inputs):
    captured = []
    model.classifier.register_forward_pre_hook(lambda _, arguments: captured.extend(arguments))
    model(**inputs)
    return captured[0].flatten(1)


def get_image_features(model, inputs):
    return model.get_image_features(**inputs).pooler_output


def get_unmasked_class_token(model, inputs):
    model.config.mask_ratio = 0.0
    return model(**inputs).last_hidden_state[:, 0]


# For each family: a model, its processor, and a function that returns the features that the model itself uses.
FAMILIES = {
    "vit": lambda: (
        transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        transformers.ViTImageProcessorPil(size=SQUARE),
        get_classifier_input,
    ),
    "swin": lambda: (
        transformers.SwinForImageClassification(
            transformers.SwinConfig(image_size=16, embed_dim=8, depths=[1], num_heads=[2], window_size=2)
        ),
        transformers.ViTImageProcessorPil(size=SQUARE),
        get_classifier_input,
    ),
    "resnet": lambda: (
        transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=4, hidden_sizes=[16], depths=[1])
        ),
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}),
        get_classifier_input,
    ),
    "cropping off": lambda: (
        transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        transformers.BitImageProcessorPil(size=SQUARE, crop_size=8, do_center_crop=False),
        get_classifier_input,
    ),
    "no pooler and no class token": lambda: (
        transformers.IJepaForImageClassification(transformers.IJepaConfig(**VISION)),
        transformers.ViTImageProcessorPil(size=SQUARE),
        get_classifier_input,
    ),
    "clip": lambda: (
        transformers.CLIPModel(transformers.CLIPConfig(**MULTIMODAL)),
        transformers.CLIPImageProcessorPil(**CROPPED),
        get_image_features,
    ),
    "siglip": lambda: (
        transformers.SiglipModel(transformers.SiglipConfig(**MULTIMODAL)),
        transformers.SiglipImageProcessorPil(size=SQUARE),
        get_image_features,
    ),
    "mae": lambda: (
        transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION)),
        transformers.ViTImageProcessorPil(size=SQUARE),
        get_unmasked_class_token,
    ),
    "dinov2": lambda: (
        transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
        transformers.BitImageProcessorPil(**CROPPED),
        lambda model, inputs: model(**inputs).pooler_output,
    ),
}


def save_model(directory, family, seed=0):
    torch.manual_seed(seed)
    model, processor, get_features = FAMILIES[family]()
    model.eval().save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor, get_features


@pytest.mark.parametrize("family", FAMILIES)
def test_features_match_model_output_and_are_deterministic(tmp_path, family):
    model, processor, get_features = save_model(tmp_path, family)
    inputs = processor([Image.fromarray(photo) for photo in PHOTOS], return_tensors="pt")
    expected = F.normalize(get_features(model, inputs)).detach()
    first, second = (PretrainedEncoder(str(tmp_path), "cpu") for _ in range(2))
    assert first.name == second.name
    np.testing.assert_array_equal(first(Images(PHOTOS)), second(Images(PHOTOS)))
    np.testing.assert_allclose(first(Images(PHOTOS)), expected, atol=1e-5)


def test_grey_float_and_uncropped_images_of_any_shape_are_encoded(tmp_path):
    save_model(tmp_path, "dinov2")
    transformers.BitImageProcessorPil(size={"shortest_edge": 16}, do_center_crop=False).save_pretrained(tmp_path)
    grey = PHOTOS[0][..., 0]
    images = [grey, grey[:3], np.dstack([grey] * 3), grey / np.float32(255)]
    features = PretrainedEncoder(str(tmp_path), "cpu")(Images(images))
    np.testing.assert_allclose(features[2:], features[[0, 0]], atol=1e-6)


def create_runtimes(*encoder_directories):
    """Create one node for each encoder. Node i holds the digit i."""
    return [
        create_runtime(f"n{label}", load_digit_images(label), label, Owner(directory))
        for label, directory in enumerate(encoder_directories)
    ]


def test_nodes_with_copies_of_one_model_predict_together(tmp_path):
    save_model(tmp_path / "first", "dinov2")
    save_model(tmp_path / "second", "dinov2")
    probes = np.vstack([load_digit_images(label, slice(10)) for label in range(2)])
    prediction = run_job(create_runtimes(tmp_path / "first", tmp_path / "second"), probes)
    assert (prediction.labels == np.arange(20) // 10).mean() > 0.8


@pytest.mark.parametrize("difference", ["weights", "preprocessing"])
def test_nodes_with_different_models_are_rejected(tmp_path, difference):
    save_model(tmp_path / "first", "dinov2")
    save_model(tmp_path / "second", "dinov2", seed=1 if difference == "weights" else 0)
    if difference == "preprocessing":
        transformers.BitImageProcessorPil(**CROPPED, image_mean=0).save_pretrained(tmp_path / "second")
    with pytest.raises(UserError, match="encoder is pretrained"):
        run_job(create_runtimes(tmp_path / "first", tmp_path / "second"))


def assert_load_fails(directory, cause=""):
    with pytest.raises(UserError, match=f"Cannot load the encoder.*{cause}"):
        OnocClassifier(encoder=directory).fit(load_digit_images(0), [0] * 40)


def test_empty_directory_is_rejected(tmp_path):
    assert_load_fails(tmp_path)


def test_text_model_is_rejected(tmp_path):
    transformers.BertModel(transformers.BertConfig(**LAYER, vocab_size=8)).save_pretrained(tmp_path)
    assert_load_fails(tmp_path)


def test_incomplete_checkpoint_is_rejected(tmp_path):
    save_model(tmp_path, "dinov2")
    path = tmp_path / "model.safetensors"
    save_file({name: weight.clone() for name, weight in load_file(path).items() if "cls_token" not in name}, path)
    assert_load_fails(tmp_path, "lacks 1 weights")


@pytest.mark.parametrize("family", ["dinov2", "resnet"])
class TestFormat1Store:
    """A store of format 1 keeps its encoder variant until all its classes are fitted again."""

    @pytest.fixture(autouse=True)
    def load_sample(self, family):
        directory = Path(__file__).parents[1] / "format-1" / "pretrained" / family
        self.store = Store({path.stem: path.read_bytes() for path in directory.glob("*.safetensors")})
        self.owner = Owner(directory / "encoder")
        self.probes = load_digit_images(1, slice(5))
        self.expected_errors = np.loadtxt(directory / "errors.txt")

    def create_stored_runtime(self, x=None, y=None):
        return create_runtime("old", x, y, self.owner, NodeIdentity("old", self.store))

    def assert_recorded_errors(self):
        errors = run_job([self.create_stored_runtime()], self.probes, config=None).errors[:, 0]
        np.testing.assert_allclose(errors, self.expected_errors, atol=1e-3)

    def predict_with_new_node(self):
        new_runtime = create_runtime("new", load_digit_images(1), 1, self.owner)
        return run_job([self.create_stored_runtime(), new_runtime], self.probes)

    def add_class(self):
        self.create_stored_runtime(load_digit_images(2), 2).node.fit()

    def test_gives_recorded_errors(self):
        self.assert_recorded_errors()

    def test_gives_recorded_errors_after_adding_class(self):
        self.add_class()
        self.assert_recorded_errors()

    def test_is_rejected_beside_new_node(self):
        self.add_class()
        with pytest.raises(UserError, match="with its own processor at new"):
            self.predict_with_new_node()

    def test_joins_new_node_after_refitting_all_classes(self):
        self.add_class()
        images = np.vstack([load_digit_images(0), load_digit_images(2)])
        self.create_stored_runtime(images, np.repeat([0, 2], 40)).node.fit(overwrite=True)
        assert self.predict_with_new_node().classes.tolist() == [0, 1, 2]


def test_damaged_weights_are_reported(tmp_path):
    transformers.ViTConfig(**LAYER).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor"}')
    weights = tmp_path / "model.safetensors"
    weights.write_bytes((2**40).to_bytes(8, "little") + b"{}")
    with pytest.raises(UserError, match=r"Cannot load the encoder.*header"):
        PretrainedEncoder(str(tmp_path), "cpu")
    with pytest.raises(UserError, match="must be a safetensors file"):
        Vgg(weights)
