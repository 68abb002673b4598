"""The CUDA C++ on the page "Ask the device once", run against a runtime that counts its calls."""

import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/fp8_kernels.rst"
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

HARNESS = r"""
#include <chrono>
#include <iostream>
#include <string>
#include <thread>

static std::atomic<int> queries{0};
static int runtime_version = 12080, failures = 0;

extern "C" {
const char* cudaGetErrorString(cudaError_t) { return "driver"; }
cudaError_t cudaGetDeviceCount(int* count) { *count = 2; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = runtime_version; return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  ++queries;
  if (attribute != cudaDevAttrComputeCapabilityMajor) return cudaErrorInvalidValue;
  if (failures && failures--) return cudaErrorUnknown;
  // Gives a race room to show. Right code passes however long this takes.
  std::this_thread::sleep_for(std::chrono::milliseconds(30));
  *value = 9 + device;
  return cudaSuccess;
}
}

static void ask(int device) {
  try {
    std::cout << device_major(device) << ' ';
  } catch (const std::out_of_range&) {
    std::cout << "range ";
  } catch (const std::runtime_error& error) {
    std::cout << (std::string(error.what()) == "driver" ? "driver " : "refused ");
  }
}

int main(int, char** argv) {
  const std::string scenario = argv[1];
  if (scenario == "devices") {
    for (int device : {1, 0, 1, 0}) ask(device);
  } else if (scenario == "threads") {
    std::atomic<int> wrong{0};
    std::vector<std::thread> threads;
    for (int i = 0; i < 8; ++i)
      threads.emplace_back([&, i] {
        for (int call = 0; call < 200; ++call) wrong += device_major(i % 2) != 9 + i % 2;
      });
    for (auto& thread : threads) thread.join();
    std::cout << "wrong=" << wrong << ' ';
  } else if (scenario == "old_runtime") {
    runtime_version = 12060;
    for (int device : {1, 1, 0}) ask(device);
  } else if (scenario == "failed_query") {
    failures = 1;
    for (int device : {0, 0, 0}) ask(device);
  } else if (scenario == "no_such_device") {
    for (int device : {-1, 2}) ask(device);
  }
  std::cout << "queries=" << queries;
}
"""


def listing():
    (block,) = re.findall(r"\.\. code-block:: cpp\n((?:\n|   .*\n)+)", PAGE.read_text())
    return textwrap.dedent(block)


def nvcc(source, path, *options):
    path.write_text(source)
    output = path.with_suffix(".out")
    command = ["nvcc", "-std=c++17", *options, str(path), "-o", str(output)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return output


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("query") / "harness.cpp"
    return nvcc(listing() + HARNESS, path, "-cudart=none", "--no-device-link", "-lpthread")


def test_the_page_holds_the_listing():
    assert "int device_major(int device)" in listing()


@needs_nvcc
def test_the_listing_compiles_as_cuda_without_warnings(tmp_path):
    nvcc(listing(), tmp_path / "query.cu", "-c", "-Werror=all-warnings", "-Xcompiler=-Wall,-Werror")


@needs_nvcc
@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("devices", "10 9 10 9 queries=2"),
        ("threads", "wrong=0 queries=2"),
        ("old_runtime", "refused refused 9 queries=3"),
        ("failed_query", "driver 9 9 queries=2"),
        ("no_such_device", "range range queries=0"),
    ],
)
def test_the_listing_asks_each_device_once(program, scenario, expected):
    result = subprocess.run([program, scenario], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (0, expected)
