# Set-up: installs what this page needs if it is missing. It never replaces your torch or NumPy.
def set_up(sources: list[str], extras: list[str]) -> None:
    import glob
    import importlib
    import re
    import shlex
    import shutil
    import subprocess
    import sys
    import tempfile
    from importlib.metadata import version
    from importlib.util import find_spec

    def install(*wanted: str, name: str = "") -> str:
        """Returns pip's complaint, if any."""
        names = name or ", ".join(wanted)
        if not find_spec("pip"):
            raise RuntimeError(
                f"This Python has no pip, so it cannot install {names}. Install that "
                "with your own tool, or add pip with this command, and run this cell again:\n"
                f"{shlex.quote(sys.executable)} -m ensurepip"
            )
        print(f"Installing {names}. This can take some minutes.", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/keep.txt", "w") as keep:
                keep.writelines(f"{p}=={version(p)}\n" for p in ("torch", "numpy") if find_spec(p))
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", keep.name]
            result = subprocess.run([*pip, *wanted], capture_output=True, text=True)
        importlib.invalidate_caches()
        print("That failed." if result.returncode else "Done.")
        return result.stderr[-1500:] if result.returncode else ""

    def has_library() -> bool:
        spec = find_spec("perfrecipes")
        return spec is not None and spec.origin is not None  # a mere folder has no origin

    complaints = ""
    with tempfile.TemporaryDirectory() as copies:
        # A browser may save it as "...any (1).whl" or "...any-2.whl", which pip would refuse.
        found = sorted(glob.glob("perfrecipes-*.whl"), reverse=True)
        wheels = [shutil.copy(w, copies + "/" + re.sub(r"(?<=-any).+", ".whl", w)) for w in found]
        for source in [*wheels, *sources]:
            if not has_library():
                complaints += install(
                    source, name="the wheel of perfrecipes" if source in wheels else ""
                )
    if not has_library():
        cause = "pip could not install perfrecipes, and its reason is below."
        raise RuntimeError(
            f"{cause if complaints else 'perfrecipes is missing, and so is its wheel.'} "
            "It needs Python 3.11 and torch 2.11, or newer. "
            "On the site that this notebook came from, follow its Use in Colab button or open "
            "Manual, Set-up. Download the wheel there, put it beside this notebook "
            f"(in Colab, upload it), and run this cell again.\n{complaints}"
        )
    # Triton exists for Linux only, and its page does without it elsewhere.
    missing = [e for e in extras if not find_spec(e) and (e != "triton" or sys.platform == "linux")]
    if missing and (complaints := install(*missing)):
        raise RuntimeError(f"Could not install {', '.join(missing)}.\n{complaints}")
