# The conda package, which packaging/release.sh makes from a wheel. It serves every Python from 3.10.
package:
  name: fusecomm
  version: ${{ env.get("FUSECOMM_VERSION") }}

build:
  script:
    file: build.sh
    env:
      FUSECOMM_WHEEL: ${{ env.get("FUSECOMM_WHEEL") }}
  python:
    version_independent: true
    entry_points: []
  # The binaries find their libraries by relative paths already.
  dynamic_linking:
    binary_relocation: false
    overlinking_behavior: ignore
    overdepending_behavior: ignore
  prefix_detection:
    ignore: true

requirements:
  build:
    - python 3.12.*
  host:
    - python 3.11.*
  run:
    - __glibc >=2.28
    - libgcc
    - numpy >=1.23
    - python >=3.10
    - python-gil
  ignore_run_exports:
    from_package: [python]

about:
  license: Apache-2.0
  summary: Fast, reproducible communication for distributed training
