<!-- A SCARA arm with a parallel gripper. Only the fingers, the object and the table collide. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <!-- With the default cone, a grasped object creeps out of the fingers. -->
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <size memory="256K"/>
  <default>
    <geom contype="0" conaffinity="0" friction="0.8"/>
    <default class="finger">
      <joint type="slide" range="0.004 0.038" damping="6" armature="0.05"/>
      <geom type="box" size="0.007 0.004 0.03" mass="0.04" contype="1"/>
      <position kp="200" forcerange="-25 25"/>
    </default>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1" contype="2"/>
    <geom type="cylinder" size="0.04" fromto="0 0 0 0 0 0.36"/>
    <body name="upper_arm" pos="0 0 0.36">
      <joint name="shoulder" axis="0 0 1" range="-2.5 2.5" armature="0.01"/>
      <geom type="capsule" size="0.025" fromto="0 0 0 0.25 0 0" mass="1"/>
      <body name="forearm" pos="0.25 0 0">
        <joint name="elbow" axis="0 0 1" range="-2.5 2.5" armature="0.01"/>
        <geom type="capsule" size="0.02" fromto="0 0 0 0.25 0 0" mass="0.6"/>
        <body name="hand" pos="0.25 0 -0.17">
          <joint name="lift" type="slide" axis="0 0 1" range="-0.1 0.03"/>
          <geom type="capsule" size="0.01" fromto="0 0 0.02 0 0 0.28" mass="0.12"/>
          <geom type="box" size="0.02 0.055 0.01" pos="0 0 0.01" mass="0.2"/>
          <body name="left_finger" pos="0 0.004 -0.06" childclass="finger">
            <joint name="left_finger" axis="0 1 0"/>
            <geom/>
          </body>
          <body name="right_finger" pos="0 -0.004 -0.06" childclass="finger">
            <joint name="right_finger" axis="0 -1 0"/>
            <geom/>
          </body>
        </body>
      </body>
    </body>
    <body name="object" pos="0.348 0 0.02">
      <freejoint/>
      <geom name="object" type="box" size="0.02 0.02 0.02" mass="0.1" conaffinity="3"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="shoulder" kp="150" kv="10" forcerange="-20 20"/>
    <position joint="elbow" kp="60" kv="3.5" forcerange="-10 10"/>
    <position joint="lift" kp="1000" kv="50" forcerange="-60 60"/>
    <position joint="left_finger" class="finger"/>
    <position joint="right_finger" class="finger"/>
  </actuator>
</mujoco>
