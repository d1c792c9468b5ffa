import java.io.OutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.hdfs.MiniDFSCluster;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.MiniYARNCluster;

/**
 * Runs HDFS, and with the argument "yarn" also YARN, on loopback until it is killed.
 *
 * <p>Arguments: a directory for the data and for conf/core-site.xml, and "hdfs" or "yarn".
 */
public class MiniCluster {
  public static void main(String[] arguments) throws Exception {
    // The servers' threads would keep the JVM alive after a failed start.
    Thread.currentThread()
        .setUncaughtExceptionHandler(
            (thread, error) -> {
              error.printStackTrace();
              Runtime.getRuntime().halt(1);
            });
    Path directory = Path.of(arguments[0]);
    Configuration clientConf = new Configuration(false);
    Configuration conf = new YarnConfiguration();
    conf.set(MiniDFSCluster.HDFS_MINIDFS_BASEDIR, directory.resolve("hdfs").toString());
    MiniDFSCluster hdfs = new MiniDFSCluster.Builder(conf).numDataNodes(1).build();
    hdfs.getFileSystem()
        .setPermission(new org.apache.hadoop.fs.Path("/"), new FsPermission((short) 0777));
    clientConf.set("fs.defaultFS", "hdfs://127.0.0.1:" + hdfs.getNameNodePort());
    clientConf.set("dfs.replication", "1");

    if (arguments[1].equals("yarn")) {
      Map.of(
              "yarn.resourcemanager.bind-host", "127.0.0.1",
              "yarn.nodemanager.bind-host", "127.0.0.1",
              "yarn.minicluster.yarn.nodemanager.resource.memory-mb", "16384",
              "yarn.nodemanager.disk-health-checker.enable", "false",
              "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms", "200",
              "yarn.scheduler.capacity.root.queues", "default",
              "yarn.scheduler.capacity.root.default.capacity", "100",
              "yarn.scheduler.capacity.maximum-am-resource-percent", "1",
              "yarn.nodemanager.env-whitelist", "JAVA_HOME,PATH,LANG,SPARK_LOCAL_IP,NUMBA_CACHE_DIR")
          .forEach(conf::set);
      MiniYARNCluster yarn = new MiniYARNCluster("yarn", 1, 1, 1);
      yarn.init(conf);
      yarn.start();
      yarn.waitForNodeManagersToConnect(60_000);
      for (String service : new String[] {"", ".scheduler", ".webapp"}) {
        String key = "yarn.resourcemanager" + service + ".address";
        clientConf.set(key, yarn.getConfig().get(key));
      }
    }

    Path confDirectory = Files.createDirectories(directory.resolve("conf"));
    // Each site file overrides only its own defaults. The last one signals that the cluster is up.
    for (String name : new String[] {"yarn-site.xml", "hdfs-site.xml", "core-site.xml"}) {
      try (OutputStream stream = Files.newOutputStream(confDirectory.resolve("site.tmp"))) {
        clientConf.writeXml(stream);
      }
      Files.move(confDirectory.resolve("site.tmp"), confDirectory.resolve(name));
    }
    Thread.currentThread().join();
  }
}
