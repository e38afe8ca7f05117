import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import rcnn
from rcnn.data.images import is_video
from rcnn.errors import RcnnError
from rcnn.evaluation.overlap import compute_iou
from rcnn.inference.video import open_video_writer, read_video_frames
from rcnn.workflows.predict import predict_files

VARIABLE_TIMES_MS = [0, 40, 50, 400, 433, 1500]


def write_lossless_video(path, images, times_ms, rotation=0, is_mirrored=False):
    """Players rotate the stored `images` counter-clockwise by `rotation` degrees, and then mirror them."""
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 25, width=images[0].width, height=images[0].height, pix_fmt="rgb24")
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        stream.set_display_rotation(rotation, hflip=is_mirrored)
        for image, time_ms in zip(images, times_ms, strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts, frame.time_base = time_ms, stream.codec_context.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_ramp_video(path, codec="h264", options=None, damaged_indices=()):
    """Write 20 gray frames at 10 per second, each with the level 10 * index."""
    container_options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}  # the index survives truncation
    with av.open(path, "w", container_options=container_options) as container:
        pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream = container.add_stream(codec, 10, options, width=96, height=64, pix_fmt=pixel_format)
        for index in range(20):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 96, 3), 10 * index, np.uint8))))
        container.mux(stream.encode())
    data = bytearray(path.read_bytes())
    with av.open(path) as container:
        for packet in container.demux():
            if packet.pts is not None and round(10 * packet.pts * packet.time_base) in damaged_indices:
                offset = data.index(bytes(packet), packet.pos)
                data[offset : offset + packet.size] = b"\xff" * packet.size
    path.write_bytes(data)
    return path


def read_ramp_indices(path):
    """Return the frame indices, after asserting that each agrees with its frame's time and level."""
    frames = list(read_video_frames(path))
    for frame in frames:
        assert frame.time == frame.frame_index / 10
        assert frame.image.getpixel((0, 0))[1] == pytest.approx(10 * frame.frame_index, abs=4)
    return [frame.frame_index for frame in frames]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_display_matrix_is_applied(tmp_path, rotation, is_mirrored):
    stored_image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8))
    (frame,) = read_video_frames(write_lossless_video(tmp_path / "a.mov", [stored_image], [0], rotation, is_mirrored))
    expected = stored_image.rotate(rotation, expand=True)
    np.testing.assert_array_equal(frame.image, ImageOps.mirror(expected) if is_mirrored else expected)


@pytest.mark.parametrize("suffix", ["ts", "m2ts", "mp4", "mkv", "avi", "flv", "h264"])
def test_containers_give_every_frame_from_time_zero(tmp_path, suffix, capsys):
    path = write_ramp_video(tmp_path / f"a.{suffix}")
    assert is_video(path)
    assert read_ramp_indices(path) == list(range(20))
    assert not capsys.readouterr().err


def test_time_continues_across_concatenated_transport_streams(tmp_path):
    path = write_ramp_video(tmp_path / "a.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read_video_frames(path)] == [index / 10 for index in range(40)]


@pytest.mark.parametrize(
    ("name", "codec", "options", "damaged_indices"),
    [
        ("a.mp4", "h264", {"g": "1"}, {7}),
        ("a.mp4", "h264", {"x264-params": "bframes=2:b-adapt=0:b-pyramid=none:scenecut=0"}, {7}),
        ("a.mkv", "h264", {"g": "1"}, {5, 6, 19}),
        ("a.avi", "mjpeg", None, {0, 7}),
    ],
)
def test_damaged_frames_are_skipped_and_counted(tmp_path, capsys, name, codec, options, damaged_indices):
    path = write_ramp_video(tmp_path / name, codec, options, damaged_indices)
    assert read_ramp_indices(path) == sorted(set(range(20)) - damaged_indices)
    assert f"{name}: skipped {len(damaged_indices)} damaged frame" in capsys.readouterr().err


def test_truncated_video_yields_its_frames_and_then_raises(tmp_path):
    path = write_ramp_video(tmp_path / "a.mp4", options={"g": "1"})
    with av.open(path) as container:
        offset = list(container.demux())[12].pos
    path.write_bytes(path.read_bytes()[:offset])
    frames = read_video_frames(path)
    assert [next(frames).frame_index for _ in range(12)] == list(range(12))
    with pytest.raises(RcnnError, match=r"a\.mp4: is truncated after 12 frames"):
        next(frames)


def test_error_names_unreadable_video(tmp_path):
    (tmp_path / "text.mp4").write_bytes(b"text")
    write_ramp_video(tmp_path / "damaged.avi", "mjpeg", damaged_indices=range(20))
    for name in ("text.mp4", "damaged.avi", "missing.mp4"):
        with pytest.raises(RcnnError, match=name):
            list(read_video_frames(tmp_path / name))


def test_output_is_tagged_and_encoded_as_bt709(tmp_path):
    red, green, blue = color = (30, 200, 60)
    with open_video_writer(tmp_path / "a.mp4", Fraction(25)) as writer:
        writer.write_frame(Image.new("RGB", (64, 48), color), 0)
        writer.write_frame(Image.new("RGB", (33, 21), color), 0.04)  # the size can change within a transport stream
    with av.open(tmp_path / "a.mp4") as container:
        frame, _ = container.decode(video=0)
    assert (frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range) == (1, 1, 1, 1)
    luma = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    expected = [
        16 + 219 / 255 * luma,
        128 + 224 / 255 * (blue - luma) / 1.8556,
        128 + 224 / 255 * (red - luma) / 1.5748,
    ]
    assert [bytes(plane)[0] for plane in frame.planes] == pytest.approx(expected, abs=1.5)
    for decoded_frame in read_video_frames(tmp_path / "a.mp4"):
        assert decoded_frame.image.getpixel((8, 8)) == pytest.approx(color, abs=2)


def test_prediction_keeps_orientation_and_variable_frame_times(trained_model, squares_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = [Image.open(sample.path).crop((0, 0, 127, 95)) for sample in rcnn.read_dataset(squares_directory)[:6]]
    stored_images = [image.rotate(-90, expand=True) for image in images]
    write_lossless_video(tmp_path / "a:b.MOV", stored_images, VARIABLE_TIMES_MS, rotation=90)
    results = list(predict_files(trained_model, [Path("a:b.MOV")], out=tmp_path / "out"))
    for detections, image in zip(results, images, strict=True):
        assert compute_iou(trained_model.predict(image).boxes, detections.boxes).max(1).min() > 0.99
    records = [json.loads(line) for line in (tmp_path / "out/detections.jsonl").read_text().splitlines()]
    assert [(record["frame"], 1000 * record["time"]) for record in records] == list(enumerate(VARIABLE_TIMES_MS))
    assert {record["image"] for record in records} == {"a:b.MOV"}
    with av.open(tmp_path / "out/videos/a:b.MOV.mp4") as container:
        output_frames = list(container.decode(video=0))
    assert [round(1000 * frame.time) for frame in output_frames] == VARIABLE_TIMES_MS
    assert (output_frames[0].rotation, output_frames[0].width, output_frames[0].height) == (0, 128, 96)
    output_pixels = output_frames[0].to_ndarray(format="rgb24")[:95, :127]
    assert np.abs(output_pixels - np.asarray(results[0].draw(), float)).mean() < 16


def test_prediction_continues_after_an_unreadable_video(trained_model, squares_directory, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(b"text")
    sources = [tmp_path / "bad.mp4", rcnn.read_dataset(squares_directory)[0].path]
    error, detections = predict_files(trained_model, sources, out=tmp_path / "out")
    assert "bad.mp4: cannot be read as a video" in str(error)
    assert len(detections)
    assert not (tmp_path / "out/videos").exists()
