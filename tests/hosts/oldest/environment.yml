# The oldest frameworks that are supported. PyPI has this torch only with 3 GB of CUDA libraries.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pytorch=2.6.0=cpu_generic*
  - pip
  - pip:
      - array-api-strict==2.6.1
      - autograd==1.9.1
      - dask==2026.11.0
      - equinox==0.13.8
      - expecttest==0.3.0
      - flax==0.10.6
      - jax==0.5.3
      - jaxlib==0.5.3
      - keras==3.6.0
      - matplotlib==3.11.2
      - optax==0.2.9
      - orbax-checkpoint==0.11.12
      - pytest==9.2.0
      - safetensors==0.8.0
      - scikit-learn==1.9.1
