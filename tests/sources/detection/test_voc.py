import numpy as np
import pytest
from torchvision.datasets import VOCDetection

from gpufeed import DataError, GpufeedError
from gpufeed.sources import DetectionCsv, Voc
from tests.support.opened import damaged, opened, targets, write_image

HAND = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"


def item(name, box, extra=""):
    corners = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object>{extra}<name>{name}</name><bndbox>{corners}</bndbox></object>\n"


def document(*items, filename="a.png", size=(40, 30)):
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>\n<filename>{filename}</filename>{sides}\n{''.join(items)}</annotation>\n"


CLEAN = document(item("zèbre", (1, 2, 20.5, 25), HAND), item("cat", (30, 5, 45, 30), "<difficult>1</difficult>"))
EXPECTED = [([[1, 2, 20.5, 25], [30, 5, 40, 30]], ["zèbre", "cat"])]


@pytest.fixture
def voc(tmp_path):
    write_image(tmp_path / "images/a.png")
    (tmp_path / "xml").mkdir()

    def read(text=CLEAN, fitted=None, **options):
        (tmp_path / "xml/a.xml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return opened(Voc(tmp_path / "xml", tmp_path / "images", **options), fitted)

    return read


def test_raccoon_is_the_same_from_voc_from_csv_and_from_torchvision(real_data):
    from defusedxml.ElementTree import parse

    folder = real_data / "raccoon"
    ours = opened(Voc(folder / "voc", folder / "images"))
    theirs = opened(DetectionCsv(folder / "labels.csv", folder / "images"))
    assert targets(ours) == targets(theirs)
    assert ours.classes == theirs.classes == ("__background__", "raccoon")
    for (boxes, _), file in zip(targets(ours), sorted((folder / "voc").iterdir()), strict=True):
        objects = VOCDetection.parse_voc_xml(parse(file).getroot())["annotation"]["object"]
        assert boxes == [[float(one["bndbox"][key]) for key in ("xmin", "ymin", "xmax", "ymax")] for one in objects]


def test_labels_are_sorted_from_one_and_parts_are_not_objects(voc):
    samples = voc()
    assert samples.classes == ("__background__", "cat", "zèbre")
    assert targets(samples) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        *(('<?xml version="1.0" encoding="windows-1252"?>' + CLEAN).encode(name) for name in ("cp1252", "utf-8")),
        CLEAN.replace("è", "e\u0300"),
        ('<?xml version="1.0" encoding="GBK"?>' + CLEAN).encode("gbk"),
        '\n <?xml version="1.0"?>' + CLEAN.replace("\n", "\r\n"),
        "<!DOCTYPE annotation>" + CLEAN,
        CLEAN.replace("<annotation>", '<annotation xmlns="urn:voc">'),
        CLEAN.replace("xmin", "XMIN").replace("object>", "Object>"),
        CLEAN.replace(">cat<", ">\n <![CDATA[cat]]> <!-- tabby --><"),
        CLEAN.replace("a.png", "old name.jpg"),
        CLEAN.replace("a.png", r"C:\data\a.png"),
        CLEAN.replace("<width>40", "<width>0"),
    ],
    ids=lambda text: "",
)
def test_files_are_read_as_people_save_them(voc, text):
    assert targets(voc(text)) == EXPECTED


def test_difficult_objects_can_be_marked_or_dropped(voc):
    assert voc().columns["target"].iscrowd.tolist() == [0, 0]
    assert voc(difficult="crowd").columns["target"].iscrowd.tolist() == [0, 1]
    assert targets(voc(difficult="drop"))[0][1] == ["zèbre"]


def test_an_image_without_objects_stays(voc):
    assert targets(voc(document())) == [([], [])]


def test_filename_finds_an_image_with_another_stem(voc, tmp_path):
    (tmp_path / "images/a.png").rename(tmp_path / "images/photo.png")
    assert targets(voc(CLEAN.replace("a.png", "photo.png"))) == EXPECTED
    with pytest.raises(DataError, match="holds none of the annotated images"):
        voc()


def test_a_filename_that_disputes_the_stem_warns(voc, tmp_path):
    write_image(tmp_path / "images/b.png")
    with pytest.warns(UserWarning, match=r"names b\.png but is paired with a\.png"):
        voc(CLEAN.replace("a.png", "b.png"))


def test_an_image_set_chooses_and_orders(voc, tmp_path):
    for name in "bc":
        write_image(tmp_path / f"images/{name}.png")
        (tmp_path / f"xml/{name}.xml").write_text(document(item(name, (1, 1, 5, 5)), filename=f"{name}.png"))
    (tmp_path / "set.txt").write_text("c\n\nb.png\n")
    assert [names for _, names in targets(voc(image_set=tmp_path / "set.txt"))] == [["c"], ["b"]]
    (tmp_path / "set.txt").write_text("c\nd\n")
    with pytest.raises(DataError, match=r"set\.txt, line 2: 'd' has no XML"):
        voc(image_set=tmp_path / "set.txt")


def test_a_split_goes_by_image_and_its_rarest_class(voc, tmp_path):
    for name, classes in (("b", ["cat", "cat"]), ("c", [])):
        write_image(tmp_path / f"images/{name}.png")
        items = (item(one, (1, 1, 5, 5)) for one in classes)
        (tmp_path / f"xml/{name}.xml").write_text(document(*items, filename=f"{name}.png"))
    voc()
    samples = opened(Voc(tmp_path / "xml", tmp_path / "images"), split=lambda count, strata: np.argsort(strata))
    assert samples.rows.tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (document(item("a", (1, 1, 5, 5)), item("a", (9, 1, 5, 5))), r"a\.xml, object 2: .* corners swapped"),
        (document(item("a", (5, 1, 5, 5))), r"object 1: .* is empty"),
        (document(item("a", (1, "nan", 5, 5))), r"object 1: .* finite"),
        (document(item("a", (41, 1, 50, 5))), r"object 1: .* wholly outside .*a\.png"),
        (document(item("a", (41, 1, 50, 5)), size=None), r"object 1: .* wholly outside .*a\.png"),
        (document(item("a", (1, "1,5", 5, 5))), "object 1: <ymin> is '1,5'"),
        (document(item("", (1, 1, 5, 5))), "object 1: it has no <name>"),
        (document(item("a", (1, 1, 5, 5), "<name>b</name>")), "<name> is given 2 times"),
        (document(size=(80, 60)), r"a\.xml: the annotation is for 80×60 pixels"),
        ("\n" + CLEAN.replace("cat", "cat & dog"), r"a\.xml, line 5: not well-formed"),
        ("<annotations/>", "starts with <annotations>"),
        ("<annotation>" + "<a>" * 5000 + "</a>" * 5000 + "</annotation>", "nest deeper"),
        ('<!DOCTYPE a [<!ENTITY x "y">]><annotation>&x;</annotation>', "entities"),
    ],
    ids=lambda text: "",
)
def test_bad_annotations_name_the_file_and_the_object(voc, text, message):
    with pytest.raises(DataError, match=message):
        targets(voc(text))


def test_validation_takes_the_training_labels(voc):
    fitted = voc().fitted
    assert voc(document(item("zèbre", (1, 1, 5, 5))), fitted).columns["target"].labels.tolist() == [2]
    with pytest.raises(DataError, match=r"a\.xml, object 2: the class 'cats' .*Did you mean 'cat'"):
        voc(CLEAN.replace("cat", "cats"), fitted)


def test_damage_gives_a_result_or_our_error(voc):
    refused = 0
    for data in damaged(CLEAN.encode(), 400):
        try:
            targets(voc(data))
        except GpufeedError:
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize("twin", ["Red fox", "red\xa0fox"])
def test_names_that_nearly_agree_get_a_warning(voc, twin):
    with pytest.warns(UserWarning, match="count as different"):
        voc(document(item("red fox", (1, 1, 5, 5)), item(twin, (1, 1, 5, 5))))
