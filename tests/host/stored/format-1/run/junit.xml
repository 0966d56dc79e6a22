<?xml version="1.0" encoding="utf-8"?>
<testsuites name="kit" tests="34" failures="1" errors="1" skipped="5" time="129.450">
  <testsuite name="my-model+short/cpu@project" time="13.476" tests="11" failures="1" errors="0" skipped="2">
    <testcase classname="my-model+short/cpu@project" name="outputs">
      <system-out>measured 1.25e-7, limit 1.01e-4 (0.12% of the limit), at returned loss. 2 tensors agree with float64 at 1 steps.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="gradients">
      <system-out>measured 1.83e-8, limit 1e-6 (1.8% of the limit), at 0.bias. 6 tensors agree with float64 at 1 steps.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="updates">
      <system-out>measured 4.54e-6, limit 1.13e-4 (4% of the limit), at 0.bias. 24 tensors agree with float64 at 1 steps.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="buffers">
      <system-out>measured 8.18e-8, limit 1.01e-4 (0.081% of the limit), at 1.running_mean. 3 tensors agree with float64 at 1 steps.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="placement">
      <system-out>measured 0, limit 0 (none allowed). Weights, buffers and outputs are on cpu; tied weights stayed tied, and frozen ones frozen.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="finite">
      <system-out>measured 0, limit 0 (none allowed). Every loss, weight and buffer is finite.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="learns">
      <failure message="measured 0.954, limit 0.9 (1.06× the limit), at held-out loss. Held-out loss went from 1.412 to 1.347; it must fall by 10%." type="failed">measured 0.954, limit 0.9 (1.06× the limit), at held-out loss. Held-out loss went from 1.412 to 1.347; it must fall by 10%.
measured 0.954, limit 0.9 (1.06× the limit), at held-out loss
Rerun: kit run my-model+short/cpu@project --with tqdm==4.66.5</failure>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="checkpoint">
      <system-out>measured 1.19e-7, limit 1.01e-4 (0.12% of the limit), at model: output. The saved weights load on the CPU, bit for bit, and give the device's outputs.</system-out>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="recompiles">
      <skipped message="Does not apply. This device does not count compilations." type="skipped">Does not apply. This device does not count compilations.</skipped>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="fallbacks">
      <skipped message="Does not apply. This device does not count fallbacks to the CPU." type="skipped">Does not apply. This device does not count fallbacks to the CPU.</skipped>
    </testcase>
    <testcase classname="my-model+short/cpu@project" name="matches-pinned">
      <system-out>measured 0, limit 1e-4 (0% of the limit), at model: output (output). In float64, a step gives what it gave before the overrides.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="my-model/cuda@project" time="5.991" tests="1" failures="0" errors="1" skipped="0">
    <testcase classname="my-model/cuda@project" name="case">
      <error message="torch finds no GPU. See whether nvidia-smi lists it, CUDA_VISIBLE_DEVICES hides it, or the driver is older than this torch needs." type="error">torch finds no GPU. See whether nvidia-smi lists it, CUDA_VISIBLE_DEVICES hides it, or the driver is older than this torch needs.
Rerun: kit run my-model/cuda@project --with tqdm==4.66.5</error>
    </testcase>
  </testsuite>
  <testsuite name="my-model/cpu@project" time="12.707" tests="11" failures="0" errors="0" skipped="2">
    <testcase classname="my-model/cpu@project" name="outputs">
      <system-out>measured 1.34e-7, limit 1.01e-4 (0.13% of the limit), at model: output. 2 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="gradients">
      <system-out>measured 3.98e-8, limit 1e-6 (4% of the limit), at 0.bias. 6 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="updates">
      <system-out>measured 1.36e-5, limit 1.35e-4 (10% of the limit), at 1.weight. 24 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="buffers">
      <system-out>measured 8.18e-8, limit 1.01e-4 (0.081% of the limit), at 1.running_mean. 3 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="placement">
      <system-out>measured 0, limit 0 (none allowed). Weights, buffers and outputs are on cpu; tied weights stayed tied, and frozen ones frozen.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="finite">
      <system-out>measured 0, limit 0 (none allowed). Every loss, weight and buffer is finite.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="learns">
      <system-out>measured 0.267, limit 0.9 (30% of the limit), at held-out loss. Held-out loss went from 1.412 to 0.3776; it must fall by 10%.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="checkpoint">
      <system-out>measured 9.34e-8, limit 1.01e-4 (0.092% of the limit), at model: output. The saved weights load on the CPU, bit for bit, and give the device's outputs.</system-out>
    </testcase>
    <testcase classname="my-model/cpu@project" name="recompiles">
      <skipped message="Does not apply. This device does not count compilations." type="skipped">Does not apply. This device does not count compilations.</skipped>
    </testcase>
    <testcase classname="my-model/cpu@project" name="fallbacks">
      <skipped message="Does not apply. This device does not count fallbacks to the CPU." type="skipped">Does not apply. This device does not count fallbacks to the CPU.</skipped>
    </testcase>
    <testcase classname="my-model/cpu@project" name="matches-pinned">
      <system-out>measured 0, limit 1e-4 (0% of the limit), at model: output (output). In float64, a step gives what it gave before the overrides.</system-out>
    </testcase>
  </testsuite>
  <testsuite name="my-model/xla-cpu@project" time="31.231" tests="11" failures="0" errors="0" skipped="1">
    <testcase classname="my-model/xla-cpu@project" name="outputs">
      <system-out>measured 1.77e-7, limit 1.01e-4 (0.18% of the limit), at returned loss. 2 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="gradients">
      <system-out>measured 3.51e-8, limit 1e-6 (3.5% of the limit), at 0.bias. 6 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="updates">
      <system-out>measured 1.09e-5, limit 1.47e-4 (7.4% of the limit), at 0.bias. 24 tensors agree with float64 at 6 steps.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="buffers">
      <skipped message="Known fault: Batch norm stores the biased variance. measured 0.00336, limit 1e-4 (33.5× the limit), at 1.running_var. At step 29 it is 0.0034 from float64, where the CPU is 3.6e-08; it matches the biased variance instead." type="known">Known fault: Batch norm stores the biased variance. measured 0.00336, limit 1e-4 (33.5× the limit), at 1.running_var. At step 29 it is 0.0034 from float64, where the CPU is 3.6e-08; it matches the biased variance instead.
measured 0.00336, limit 1e-4 (33.5× the limit), at 1.running_var; At step 29 it is 0.0034 from float64, where the CPU is 3.6e-08; it matches the biased variance instead.; known: my-biased-variance
torch_xla divides by n.
Rerun: kit run my-model/xla-cpu@project --with tqdm==4.66.5</skipped>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="placement">
      <system-out>measured 0, limit 0 (none allowed). Weights, buffers and outputs are on xla:0; tied weights stayed tied, and frozen ones frozen.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="finite">
      <system-out>measured 0, limit 0 (none allowed). Every loss, weight and buffer is finite.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="learns">
      <system-out>measured 0.265, limit 0.9 (29% of the limit), at held-out loss. Held-out loss went from 1.412 to 0.3746; it must fall by 10%.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="checkpoint">
      <system-out>measured 1.39e-7, limit 1.01e-4 (0.14% of the limit), at model: output. The saved weights load on the CPU, bit for bit, and give the device's outputs.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="recompiles">
      <system-out>measured 0, limit 0 (none allowed). 1 graph(s) were compiled, all in the first 2 steps.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="fallbacks">
      <system-out>measured 0, limit 0 (none allowed). No operator ran on the CPU.</system-out>
    </testcase>
    <testcase classname="my-model/xla-cpu@project" name="matches-pinned">
      <system-out>measured 0, limit 1e-4 (0% of the limit), at model: output (output). In float64, a step gives what it gave before the overrides.</system-out>
    </testcase>
  </testsuite>
</testsuites>
