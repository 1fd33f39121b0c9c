# See docs/releasing.md for the variable and the secrets that this needs.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  IMAGE: ${{ vars.IMAGE }}

jobs:
  check:
    runs-on: ubuntu-24.04
    container: rust:1.95-bookworm
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: apt-get update && apt-get install --yes python3-venv
      - id: version
        name: Compare the tag with the version
        run: |
          : "${IMAGE:?Set the repository variable IMAGE to HOST/PATH.}"
          version=$(python3 scripts/version.py)
          [ "$GITHUB_REF_NAME" = "v$version" ] || { echo "The tag should be v$version." >&2; exit 1; }
          echo "version=$version" >>"$GITHUB_OUTPUT"
      - run: make deny advisories

  archive:
    needs: check
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    # The runner's own glibc is too new for many servers.
    container: rust:1.95-bookworm
    steps:
      - uses: actions/checkout@v5
        # Cargo cannot install from a shallow clone.
        with: {persist-credentials: false, fetch-depth: 0}
      - run: apt-get update && apt-get install --yes python3-venv
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make check-install
      - uses: actions/upload-artifact@v4
        with: {name: "archive-${{ matrix.arch }}", path: dist/*.tar.gz, if-no-files-found: error}
      - if: matrix.arch == 'amd64'
        uses: actions/upload-artifact@v4
        with: {name: chart, path: dist/*.tgz, if-no-files-found: error}

  # Nothing is pushed until both archives have served a request.
  image:
    needs: [check, archive]
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      TAG: ${{ needs.check.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: docker build --tag "$IMAGE:$TAG" .
      - name: Start both programs
        run: |
          docker run --rm "$IMAGE:$TAG" --version
          docker run --rm --entrypoint envoy "$IMAGE:$TAG" --version
      - name: Push
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$IMAGE:$TAG"

  publish:
    needs: [check, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      VERSION: ${{ needs.check.outputs.version }}
    steps:
      - uses: actions/download-artifact@v5
        with: {merge-multiple: true}
      - run: sha256sum llmgw-* >SHA256SUMS
      - name: Join the images under one tag
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION-amd64" "$IMAGE:$VERSION-arm64"
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          PRERELEASE: ${{ contains(github.ref_name, '-') }}
        run: |
          gh release create "$GITHUB_REF_NAME" llmgw-* SHA256SUMS --verify-tag --prerelease="$PRERELEASE" --generate-notes \
            --notes "The image is \`$IMAGE:$VERSION\`. Install the chart with \`--set image.repository=$IMAGE\`."
