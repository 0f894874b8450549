"""Real package managers and real Python work for a root that is nobody on the host."""

import pytest

from tests.support.rootfs import debian_rootfs
from tests.support.sandboxes import MIB, job, run

pytestmark = pytest.mark.timeout(900)  # The first one on a machine builds the Debian tree.

# From a local repository, so that apt drops to its own user to fetch, as it does from a mirror.
APT_INSTALL = """
set -e
mkdir -p /tmp/greeter/DEBIAN /tmp/greeter/usr/bin /srv/repo; cd /srv/repo
printf 'Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: t\nDescription: t\n' >control
mv control /tmp/greeter/DEBIAN
printf '#!/bin/sh\nuseradd --system greeter && chown greeter /usr/bin/greet\n' >/tmp/greeter/DEBIAN/postinst
printf '#!/bin/sh\necho hello\n' >/tmp/greeter/usr/bin/greet
chmod 755 /tmp/greeter/DEBIAN/postinst /tmp/greeter/usr/bin/greet
dpkg-deb --build /tmp/greeter greeter.deb >&2
{ dpkg-deb --field greeter.deb; echo Filename: greeter.deb; echo Size: $(stat -c %s greeter.deb)
  echo SHA256: $(sha256sum greeter.deb | cut -d' ' -f1); } >Packages
echo 'deb [trusted=yes] copy:/srv/repo ./' >/etc/apt/sources.list
apt-get update >&2
apt-get install -y greeter >&2
echo $(su -s /bin/sh -c greet greeter) $(stat -c %U /usr/bin/greet)
"""

PIP_INSTALL = """
set -e
mkdir -p /tmp/wheel/answer-1.dist-info; cd /tmp/wheel
echo 'VALUE = 42' >answer.py
printf 'Metadata-Version: 2.1\nName: answer\nVersion: 1\n' >answer-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >answer-1.dist-info/WHEEL
touch answer-1.dist-info/RECORD
python3 -m zipfile -c /tmp/answer-1-py3-none-any.whl *; cd /
export PIP_BREAK_SYSTEM_PACKAGES=1
pip install --no-index --disable-pip-version-check /tmp/answer-1-py3-none-any.whl >&2
python3 -c 'import answer; print(answer.VALUE)'
"""

PARALLEL_PYTHON = """
import asyncio, concurrent.futures as futures, os, pty, numpy
with futures.ProcessPoolExecutor(2) as processes, futures.ThreadPoolExecutor(2) as threads:
    sums = [pool.submit(numpy.sum, numpy.ones(21)).result() for pool in (processes, threads)]
asyncio.run(asyncio.sleep(0))
print(int(sum(sums)), os.isatty(pty.openpty()[1]))
"""


async def test_apt_get_install_works(host, tier):
    ended = await run(host, job(debian_rootfs(), tier, APT_INSTALL, disk_bytes=512 * MIB))
    assert ended.text == "hello greeter"
    assert b"unsandboxed" not in ended.stderr


async def test_pip_install_works(host, tier):
    assert (await run(host, job(debian_rootfs(), tier, PIP_INSTALL))).text == "42"


async def test_python_has_threads_processes_terminals_and_numpy(host, tier):
    spec = job(debian_rootfs(), tier, args=("python3", "-c", PARALLEL_PYTHON), user="1000")
    assert (await run(host, spec)).text == "42 True"
