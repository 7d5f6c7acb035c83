name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions: {}

defaults:
  run:
    shell: bash

env:
  HOMEPAGE: ${{ github.server_url }}/${{ github.repository }}

jobs:
  pack:
    strategy:
      matrix:
        include:
          # Each Mac links the newest of Apple's builds of MLX that it can load.
          - os: macos-15
          - os: macos-26
          # On the runner's own system, the binary would need a newer glibc than MLX does.
          - os: ubuntu-24.04
            container: rust:1.95-bookworm
    runs-on: ${{ matrix.os }}
    container: ${{ matrix.container }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - if: runner.os == 'macOS'
        uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'macOS'
        run: rustup toolchain install 1.95 --profile default && rustup default 1.95
      - if: runner.os == 'Linux'
        run: apt-get update --quiet && apt-get install --quiet --yes python3-pip python3-venv
      - name: Compare the tag with the version
        run: |
          version=$(cargo pkgid --package mlxcel-cli | sed 's/.*[#@]//')
          [ "$GITHUB_REF_NAME" = "v$version" ] ||
            { echo "the tag is $GITHUB_REF_NAME, but Cargo.toml has $version"; exit 1; }
      - run: scripts/pack dist
      - run: scripts/check-install --packed dist archive wheel
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: dist

  homebrew:
    needs: pack
    strategy:
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Install the formula, with the archives from this disk
        run: |
          brew tap-new --no-git local/mlxcel
          python3 scripts/package/formula.py dist --version "${GITHUB_REF_NAME#v}" --homepage "$HOMEPAGE" \
            --downloads "file://$PWD/dist" >"$(brew --repository local/mlxcel)/Formula/mlxcel.rb"
          brew install local/mlxcel/mlxcel
      - run: brew test local/mlxcel/mlxcel
      - name: Get an answer from the service
        run: |
          model=HuggingFaceTB/SmolLM2-135M-Instruct
          mlxcel models pull $model
          brew services start local/mlxcel/mlxcel
          question='{"role": "user", "content": "What is the capital of France?"}'
          curl --silent --show-error --retry 6 --retry-connrefused http://127.0.0.1:8080/v1/chat/completions \
            --json "{\"model\": \"$model\", \"temperature\": 0, \"messages\": [$question]}" | grep Paris
      - if: failure()
        run: cat "$(brew --prefix)/var/log/mlxcel.log"

  publish:
    needs: homebrew
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Write the formula and the checksums
        run: |
          python3 scripts/package/formula.py dist --version "${GITHUB_REF_NAME#v}" --homepage "$HOMEPAGE" \
            --downloads "$HOMEPAGE/releases/download/$GITHUB_REF_NAME" >dist/mlxcel.rb
          (cd dist && sha256sum mlxcel* >SHA256SUMS)
      - name: Make the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          manual=$HOMEPAGE/blob/$GITHUB_REF_NAME
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --title "mlxcel ${GITHUB_REF_NAME#v}" \
            --notes "See [how to install it]($manual/docs/guides/install.md) and [what has changed]($manual/CHANGELOG.md)."
