"""The files that a user of conda has."""

import pytest

from kit.errors import InputError
from kit.host.stacks.projects.conda import read_conda

EXPORT = """\
# This file may be used to create an environment using:
# $ conda create --name <env> --file <this file>
# platform: linux-64
_libgcc_mutex=0.1=main
library=2.0=pyhd8ed1ab_0
openssl=3.0.15=h5eee18b_0
other=1.0=pypi_0
python=3.11.10=he870216_0
pytorch=2.8.0=py3.11_cuda12.1_cudnn9.1.0_0"""
TABLE = """\
# packages in environment at /opt/conda/envs/train:
#
# Name                    Version                   Build  Channel
library                   2.0                pyhd8ed1ab_0    conda-forge
openssl                   3.0.15               h5eee18b_0
other                     1.0                      pypi_0    pypi
pytorch                   2.8.0                  py3.11_0    pytorch"""
MAMBA = """\
List of packages in environment: "/opt/envs/train"

  Name     Version  Build         Channel
\u2500\u2500\u2500\u2500
""" + TABLE.partition("Channel\n")[2]
EXPLICIT = """\
@EXPLICIT
https://channel.invalid/noarch/library-2.0-pyhd8ed1ab_0.conda#0a1b
https://channel.invalid/linux-64/openssl-3.0.15-h5eee18b_0.conda
https://channel.invalid/noarch/other-1.0-py_0.tar.bz2
https://channel.invalid/linux-64/pytorch-2.8.0-py3.11_0.tar.bz2"""
ENVIRONMENT = """\
name: train
channels: [conda-forge]
dependencies:
  - python=3.11
  - openssl[build=h5*]
  - pytorch::pytorch=2.8
  - library >=2  # a remark
  - pip:
      - other==1.0
prefix: /opt/conda/envs/train"""


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", EXPORT),
        ("a.txt", TABLE),
        ("a.txt", MAMBA),
        ("a.txt", EXPLICIT),
        ("environment.yml", ENVIRONMENT),
    ],
    ids=["export", "list", "mamba", "explicit", "yaml"],
)
def test_its_releases_come_from_the_index_and_the_rest_is_named(world, name, text):
    world.publish("openssl", "3.0.15")  # somebody else's, under the same name
    packages = world.resolve(requirements=world.file(name, text.replace("\n", "\r\n"))).packages
    assert [packages[n].version for n in ("torch", "library", "other")] == ["2.8.0", "2.0", "1.0"]
    assert "openssl" not in packages
    assert any("openssl" in message.partition("Left out:")[2] for message in world.messages)


def test_it_serves_as_constraints(world):
    moved = world.moved(constraints=world.file("a.txt", "other=2.0=py_0\nzlib=1.3=h5eee18b_0"))
    assert moved == {"other": "2.0"}


@pytest.mark.parametrize(
    ("entry", "specifier"),
    [
        ("numpy", ""),
        ("numpy=1.20", "==1.20.*"),
        ("numpy==1.20", "==1.20"),
        ("numpy=1.20.3", "==1.20.3"),
        ("numpy=1.20=py_0", "==1.20"),
        ("numpy 1.20.*", "==1.20.*"),
        ("NumPy>=1.20, <2", "<2,>=1.20"),
    ],
)
def test_a_version_means_what_it_does_to_conda(tmp_path, entry, specifier):
    (path := tmp_path / "a.yml").write_text(f"dependencies:\n- {entry}\n")
    [pin] = read_conda(path, ["numpy"], print).requirements
    assert (pin.name, str(pin.specifier), pin.where) == ("numpy", specifier, f"{path}, line 2")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dependencies:\n- numpy\n\t- torch", "line 3: not valid YAML"),
        ("name: train", "lists no `dependencies`"),
        ("dependencies:\n- python=3.11", "names no package that the kit can take"),
        ("dependencies:\n- numpy=1.20|1.22", "line 2: an index has no version like"),
        ("dependencies:\n- numpy[version='>1']", "line 2: the kit takes no brackets"),
        ("dependencies:\n- pip:\n  - numpy -i https://x.invalid", "line 3: -i follows a req"),
        ("dependencies:\n- numpy: 1.20", "line 2: this is not a package"),
    ],
)
def test_a_wrong_file_is_refused_with_its_place(tmp_path, text, cause):
    (path := tmp_path / "a.yml").write_text(text)
    with pytest.raises(InputError, match=f"a.yml.*{cause}"):
        read_conda(path, ["numpy"], print)


@pytest.mark.parametrize("option", ["requirements", "constraints"])
def test_pip_freeze_has_all_its_lost_paths_named_with_the_cure(world, option):
    lost = [f"{name} @ file:///croot/{name}_1690232220950/work" for name in ("tokens", "other")]
    path = world.file("freeze.txt", "\n".join(["library==1.0", *lost]))
    with pytest.raises(InputError, match=r"line 2: .*tokens, other.*pip list --format=freeze"):
        world.resolve(**{option: path})
